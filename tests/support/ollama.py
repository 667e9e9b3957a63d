"""Ollama as an oracle: a server of its own, on loopback, with its own folder of models."""

import contextlib
import os
import shutil
import socket
import subprocess
import time

import pytest
from llama_cpp import ask

OLLAMA = shutil.which("ollama", path=os.environ.get("BACKSPOOL_OLLAMA"))
needs_ollama = pytest.mark.skipif(not OLLAMA, reason="there is no ollama")


class Ollama:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.env = {"PATH": os.environ["PATH"], "HOME": str(folder), "OLLAMA_NO_CLOUD": "1"}
        self.env |= {"OLLAMA_HOST": f"127.0.0.1:{self.port}", "OLLAMA_MODELS": f"{folder}/models"}
        self.log = folder / "log.txt"

    def __enter__(self):
        with self.log.open("w") as log:
            self.process = subprocess.Popen([OLLAMA, "serve"], env=self.env, stdout=log, stderr=log)
        while True:
            assert self.process.poll() is None, self.log.read_text()[-2000:]
            with contextlib.suppress(ConnectionError):
                ask(self.port, "/api/version")
                return self
            time.sleep(0.05)

    def __exit__(self, *_):
        self.process.terminate()  # It then ends its runners.
        self.process.wait()

    def command(self, *words):
        result = subprocess.run(
            [OLLAMA, *words], env=self.env, input="", capture_output=True, text=True, timeout=600
        )
        assert result.returncode == 0, result.stderr[-2000:]
        return result.stdout

    def chat(self, messages, options=None, **keys):
        """With the model named `mine`."""
        options = {"num_thread": 1} | (options or {})
        body = {"model": "mine", "messages": messages, "stream": False, "options": options}
        answer = ask(self.port, "/api/chat", **body, **keys)
        assert "error" not in answer, answer
        return answer

    def prompt_for(self, messages):
        return self.chat(messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
