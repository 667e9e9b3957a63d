"""Downloads, from stand-ins for the hub and its file host on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from program import MODELS, prose, refused, row, run

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        site, name = self.server, self.path.rsplit("/", 1)[1]
        site.seen.append((self.command, name, self.headers))
        if "gated" in self.path:
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if name not in site.files or "missing" in self.path:
            return self.answer(404, {})
        body = site.files[name]
        about = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        if site.file_host and name.endswith(".safetensors"):
            link = {"Location": f"{site.file_host.url}/{name}", "X-Linked-Size": len(body)}
            return self.answer(302, about | link)
        if self.command == "GET" and site.breaks:
            site.breaks -= 1
            return self.answer(200, about | {"Content-Length": len(body)}, body[:1000])
        if "Range" in self.headers:
            first = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
            span = {"Content-Range": f"bytes {first}-{len(body) - 1}/{len(body)}"}
            return self.answer(206, about | span, body[first:])
        return self.answer(200, about, body)

    do_HEAD = do_GET


def serve(files, file_host=None):
    site = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    site.files, site.file_host, site.seen, site.breaks = files, file_host, [], 0
    site.url = f"http://127.0.0.1:{site.server_port}"
    threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
    return site


@pytest.fixture
def hub(tmp_path, monkeypatch):
    files = {file.name: file.read_bytes() for file in (MODELS / "qwen2").iterdir()}
    site = serve(files, serve(files))
    for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_ENDPOINT", site.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_TOKEN", "made-up")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield site
    site.shutdown()
    site.file_host.shutdown()


def greedy(model, **keys):
    return row("sample", m=model, k=5, temperature=0, device="cpu", **keys)["ids"]


def test_a_model_lands_in_the_standard_cache(hub):
    assert greedy("owner/tiny") == greedy(MODELS / "qwen2")
    cache = Path("home/hub/models--owner--tiny")
    assert (cache / "refs/main").read_text() == COMMIT
    assert not (cache / "snapshots" / COMMIT / "gradients.safetensors").exists()
    assert all(headers["Authorization"] == "Bearer made-up" for _, _, headers in hub.seen)
    assert hub.file_host.seen
    assert not any("Authorization" in headers for _, _, headers in hub.file_host.seen)
    hub.seen.clear()
    assert greedy("owner/tiny", env={"HF_HUB_OFFLINE": "1"}) == greedy(MODELS / "qwen2")
    assert not hub.seen


def test_a_broken_transfer_is_resumed(hub):
    hub.file_host.breaks = 1
    assert greedy("owner/tiny") == greedy(MODELS / "qwen2")
    assert "bytes=1000-" in [headers["Range"] for _, _, headers in hub.file_host.seen]


def test_info_needs_no_weights(hub):
    assert row("info", "owner/tiny")["n_layer"] == 2
    assert {name for _, name, _ in hub.seen} == {"config.json"}


def test_refusals_say_what_to_do(hub):
    refused(["gated", "HF_TOKEN"], "sample", m="owner/gated")
    refused(["owner/missing", "check the name"], "sample", m="owner/missing")
    refused("HF_HUB_OFFLINE", "sample", m="owner/tiny", env={"HF_HUB_OFFLINE": "1"})


def test_a_name_in_an_index_stays_in_its_folder(hub):
    index = {"weight_map": {"lm_head.weight": "../outside.safetensors"}}
    hub.files["model.safetensors.index.json"] = json.dumps(index).encode()
    refused("../outside.safetensors", "sample", m="owner/tiny")


def test_a_dataset_is_downloaded_once(hub, tiny):
    hub.files["story.txt"] = prose(2000).encode()
    for _ in range(2):
        run("train", tiny, "--overwrite", dataset=f"{hub.file_host.url}/story.txt", max_iters=1)
    assert [method for method, _, _ in hub.file_host.seen].count("GET") == 1
