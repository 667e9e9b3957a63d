"""Runs `backspool serve` on a free port, and talks to it with the standard library."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from program import command_line, prose, run

TEMPLATE = (
    "{{ heading }}{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
CONTEXT = 1 << 16
# It would take minutes, so it lasts until it is cancelled.
ENDLESS = {"prompt": "the cat", "max_tokens": CONTEXT - 100, "ignore_eos": True}


def make_chat_model(folder):
    """A small Llama with a template and a long context. Some of its tokens are half a character."""
    (folder / "text.txt").write_text(prose(4000).replace("tree", "木"))
    shape = {"model": "llama", "n_layer": 2, "n_head": 2, "n_embd": 32, "block_size": 48}
    data = {"dataset": folder / "text.txt", "tokenizer": "bpe", "vocab_size": 272}
    steps = {"max_iters": 150, "batch_size": 8, "learning_rate": 1e-2, "eval_iters": 1}
    run("train", out_dir=folder, device="cpu", threads=1, **shape, **data, **steps)
    run("export", m=folder / "last", o=(model := folder / "model"))
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    (model / "chat_template.jinja").write_text(TEMPLATE)
    return model


def until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def children_of(process):
    files = Path(f"/proc/{process.pid}/task").glob("*/children")
    return sorted(int(child) for file in files for child in file.read_text().split())


def events(response):
    """The objects of a stream, which must end properly."""
    while (line := response.readline()) != b"data: [DONE]\n":
        assert line.startswith(b"data: ") and response.readline() == b"\n", line
        yield json.loads(line.removeprefix(b"data: "))
    assert response.read() == b"\n"


def message(body, path="/v1/completions", headers=""):
    """A request's bytes."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return f"POST {path} HTTP/1.1\r\n{headers}Content-Length: {len(data)}\r\n\r\n".encode() + data


def response_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response


class Server:
    def __init__(self, model, prefix=(), env=None, arguments=(), **keys):
        keys = {"port": 0, "served_model_name": "tiny", "dtype": "float32", "threads": 1} | keys
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*prefix, *command_line(["serve", "-m", model, "--json", *arguments], keys)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            env=os.environ | (env or {}),
        )
        line = self.process.stdout.readline()
        assert line, self.log()
        self.url = json.loads(line)["url"]
        self.address = ("127.0.0.1", int(self.url.rpartition(":")[2]))

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        """Unless the test has ended it, it must drain and exit with 0."""
        if self.process.returncode is not None:
            return
        self.process.send_signal(signal.SIGTERM)
        try:
            status = self.process.wait(5 if failure else 120)
            assert failure or status == 0, self.log()
        except subprocess.TimeoutExpired:
            assert failure, "it did not drain"
        finally:
            self.process.kill()

    def log(self):
        return os.pread(self.errors.fileno(), 1 << 20, 0).decode()

    def connect(self, data=b""):
        connection = socket.create_connection(self.address, timeout=300)
        connection.sendall(data)
        return connection

    def open(self, path, body=None, method=None, headers=None):
        """The response, with its body unread. Closing it closes the connection."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection = http.client.HTTPConnection(*self.address, timeout=300)
        method = method or ("GET" if body is None else "POST")
        connection.request(method, path, data, {"Connection": "close"} | (headers or {}))
        return connection.getresponse()

    def ask(self, path, body=None, status=200, **keys):
        with self.open(path, body, **keys) as response:
            answer = json.load(response)
        assert response.status == status, answer
        return answer

    def complete(self, **body):
        return self.ask("/v1/completions", body)

    def metrics(self):
        with self.open("/metrics") as response:
            lines = [line.split() for line in response.read().decode().splitlines()]
        return {
            line[0].removeprefix("backspool_"): float(line[1]) for line in lines if line[0] != "#"
        }

    def is_idle(self):
        now = self.metrics()
        sequences = now["running_sequences"] + now["waiting_sequences"]
        return sequences == 0 and now["free_cache_pages"] == now["cache_pages"]

    def is_listening(self):
        with contextlib.suppress(ConnectionError), self.connect():
            return True
        return False
