"""How much of the engine's output rate reaches clients that stream over HTTP?

`bench serve` and `serve` get the same load in turn: distinct prompts of random ids, all at once.
The clients are one loop that only drains its sockets and parses each stream's last event, so it
needs a small share of a core at any rate. Options that this does not know go to both commands.
"""

import argparse
import json
import random
import selectors
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from harness import BACKSPOOL, figures_of

SAMPLING = {"temperature": 0.8, "top_k": 200}


def request_for(options: argparse.Namespace, vocab_size: int) -> bytes:
    body = {
        "prompt": random.choices(range(vocab_size), k=options.prompt_tokens),
        "max_tokens": options.new_tokens,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    data = json.dumps(body | SAMPLING).encode()
    return b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data)


def stream_all(port: int, requests: list[bytes]) -> float:
    """Tokens a second, from the first request to the last event."""
    tails = {socket.create_connection(("127.0.0.1", port)): b"" for _ in requests}
    selector = selectors.DefaultSelector()
    tokens, start = 0, time.perf_counter()
    for connection, request in zip(tails, requests, strict=True):
        selector.register(connection, selectors.EVENT_READ, connection)
        connection.sendall(request)
    while tails:
        for key, _ in selector.select():
            connection = key.data
            data = connection.recv(1 << 16)
            tail = tails[connection] = (tails[connection] + data)[-1024:]
            if not data or b'{"error":' in data:
                sys.exit(f"the server failed: {tail.decode(errors='replace')}")
            if tail.endswith(b"\r\n0\r\n\r\n"):
                tokens += json.loads(tail.split(b"data: ")[-2])["usage"]["completion_tokens"]
                selector.unregister(connection)
                connection.close()
                del tails[connection]
    return tokens / (time.perf_counter() - start)


def over_http(options: argparse.Namespace, shared: list[str]) -> float:
    vocab_size = json.loads((options.model / "config.json").read_text())["vocab_size"]
    context = options.prompt_tokens + options.new_tokens
    command = [BACKSPOOL, "serve", "-m", options.model, "--port=0", f"--context={context}", *shared]
    # As in `bench serve`, each sequence has a page to spare.
    command += [
        f"--max-sequences={options.clients}",
        f"--cache-tokens={options.clients * (context + 127)}",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            if not (url := server.stdout.readline()):
                sys.exit(server.wait())
            port = int(url.rpartition(":")[2])
            rates = [
                stream_all(port, [request_for(options, vocab_size) for _ in range(options.clients)])
                for _ in range(1 + options.rounds)
            ]
        finally:
            server.terminate()
    return statistics.median(rates[1:])  # The first warms up.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=Path, help="a model folder")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--prompt-tokens", type=int, default=576)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3, help="the median of this many counts")
    parser.add_argument("--turns", type=int, default=1, help="and the median of this many turns")
    options, shared = parser.parse_known_args()
    load = {key: value for key, value in vars(options).items() if key not in ("model", "turns")}
    bench = [BACKSPOOL, "bench", "serve", options.model, "--json", *shared]
    turns = [
        (figures_of(*bench, **load, **SAMPLING)["output_tokens_per_s"], over_http(options, shared))
        for _ in range(options.turns)
    ]
    print("turns:", turns, file=sys.stderr)
    engine, served = (statistics.median(rates) for rates in zip(*turns, strict=True))
    print(
        json.dumps(
            {"engine_tokens_per_s": engine, "http_tokens_per_s": served, "share": served / engine}
        )
    )


if __name__ == "__main__":
    main()
