"""llama.cpp as an oracle: its server, on a file of ours."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

SERVER = shutil.which("llama-server", path=os.environ.get("BACKSPOOL_LLAMA_CPP"))
needs_llama_cpp = pytest.mark.skipif(not SERVER, reason="there is no llama-server")


def ask(port, route, **body):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as server:
        server.request("POST" if body else "GET", route, json.dumps(body) if body else None)
        return json.loads(server.getresponse().read().decode(errors="replace"))


@contextlib.contextmanager
def serving(file, *options):
    """Gives a function from a route and its fields to the answer. The cache is float32."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    fixed = "--host 127.0.0.1 --offline --no-warmup -np 1 -c 512 -t 1 -fa off -ctk f32 -ctv f32"
    command = [SERVER, "-m", file, "--port", str(port), *fixed.split(), *options]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
    ):
        try:
            while True:
                assert process.poll() is None, log.seek(0) or log.read()[-2000:]
                with contextlib.suppress(ConnectionError):
                    if ask(port, "/health").get("status") == "ok":
                        break
                time.sleep(0.05)
            yield lambda route, **body: ask(port, route, **body)
        finally:
            process.kill()


def add_letters(folder):
    """Gives a model of 37 tokens a tokenizer, which the server needs."""
    vocab = {chr(ord("A") + i): i for i in range(37)}
    model = {"type": "BPE", "vocab": vocab, "merges": []}
    Path(folder, "tokenizer.json").write_text(json.dumps({"model": model}))


def logprobs_in_llama_cpp(file, ids):
    """After each of `ids`, over the model's own 37 tokens."""
    gguf, torch = pytest.importorskip("gguf"), pytest.importorskip("torch")
    rows = torch.empty(len(ids), 38)
    family = gguf.GGUFReader(file).fields["general.architecture"].contents()
    with serving(file, "--override-kv", f"{family}.context_length=int:40") as ask:
        for at in range(len(ids)):
            answer = ask("/completion", prompt=ids[: at + 1], n_predict=1, n_probs=38, top_k=1)
            tops = answer["completion_probabilities"][0]["top_logprobs"]
            assert len(tops) == 38
            for top in tops:
                rows[at, top["id"]] = top["logprob"]
    assert (rows.argmax(1) < 37).all(), "the added EOS is never the likeliest"
    return rows[:, :37].log_softmax(1)
