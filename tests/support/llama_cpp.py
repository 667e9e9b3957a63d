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
