"""Downloads, from stand-ins for the hub and its file host on loopback."""

import fcntl
import hashlib
import itertools
import json
import operator
import os
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest
from corpora import read_back
from program import MODELS, prose, refused, row, run, start, wait_for

COMMIT, NEWER = "c" * 40, "d" * 40
CACHE = Path("home/hub/models--owner--tiny")
SHARD = "model-00001-of-00003.safetensors"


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
        if name in site.troubles and (trouble := next(site.troubles[name], None)):
            return self.answer(*trouble)
        if self.headers["Authorization"] == "Bearer stale":
            return self.answer(
                401, {"X-Error-Message": "Invalid credentials in Authorization header"}
            )
        if "gated" in self.path:
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if "missing" in self.path:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if self.path.startswith("/api/datasets/owner/rows/revision/"):
            siblings = [{"rfilename": file} for file in site.rows]
            return self.answer(200, {}, json.dumps({"sha": COMMIT, "siblings": siblings}).encode())
        if self.path.startswith(f"/datasets/owner/rows/resolve/{COMMIT}/"):
            body = site.rows[unquote(self.path.partition(COMMIT + "/")[2])]
            return self.answer(200, {"ETag": f'"{sha256(body)}"'}, body)
        model, _, rest = self.path[1:].partition("/resolve/")
        revision = rest.split("/")[0] or "main"
        commit = site.refs.get(revision, revision)
        if commit not in (COMMIT, NEWER):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = site.others.get(model) or site.others.get(commit) or site.files
        if name not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body = files[name]
        about = {"X-Repo-Commit": commit, "ETag": f'"{version_of(name, body)}"'}
        if site.file_host and name.endswith(".safetensors") and files is site.files:
            link = {"Location": f"{site.file_host.url}/{name}", "X-Linked-Size": len(body)}
            return self.answer(302, about | link | {"X-Linked-ETag": about["ETag"]})
        first = int(self.headers.get("Range", "0").removeprefix("bytes=").rstrip("-"))
        status, sent = 206 if first else 200, body[first:]
        about["Content-Length"] = len(sent)
        if first:
            about["Content-Range"] = f"bytes {first}-{len(body) - 1}/{len(body)}"
        if self.command == "GET" and site.breaks:
            site.breaks -= 1
            sent = sent[:1000]
        return self.answer(status, about, sent)

    do_HEAD = do_GET


def version_of(name, body):
    """Only large files have their SHA-256."""
    return sha256(body)[: 40 if name == "config.json" else 64]


def sha256(body):
    return hashlib.sha256(body).hexdigest()


def files_in(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def serve(files, file_host=None):
    site = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    site.files, site.file_host, site.seen, site.breaks = files, file_host, [], 0
    # Answers that come first, by file; and the files of other models and commits.
    site.troubles, site.others, site.refs = {}, {}, {"main": COMMIT}
    site.url = f"http://127.0.0.1:{site.server_port}"
    threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
    return site


@pytest.fixture
def hub(tmp_path, monkeypatch):
    files = files_in(MODELS / "qwen2")
    site = serve(files, serve(dict(files)))
    for name in [
        name for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))
    ]:
        monkeypatch.delenv(name)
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
    assert (CACHE / "refs/main").read_text() == COMMIT
    assert not (CACHE / "snapshots" / COMMIT / "gradients.safetensors").exists()
    assert all(headers["Authorization"] == "Bearer made-up" for _, _, headers in hub.seen)
    assert hub.file_host.seen
    assert not any("Authorization" in headers for _, _, headers in hub.file_host.seen)
    hub.seen.clear()
    assert greedy("owner/tiny", env={"HF_HUB_OFFLINE": "1"}) == greedy(MODELS / "qwen2")
    assert not hub.seen


def test_a_dataset_on_the_hub(hub, tiny):
    names = ["README.md", "main/train-0.txt", "main/train 1.txt", "main/test.txt", "b/train.txt"]
    hub.rows = {name: Path(name).stem.encode() * 99 for name in names}
    address = "hf://datasets/owner/rows"
    refused(["subsets", address + "/b"], "train", tiny, dataset=address)
    log = run("train", tiny, dataset=address + "/main", max_iters=1).err
    assert "read 2 files" in log and "left out: test.txt" in log
    assert Path("home/hub/datasets--owner--rows/snapshots", COMMIT, "main/train 1.txt").exists()
    assert read_back(address + "@v1/**/tes?.txt") == "test" * 99
    refused(["no data", "main/test.txt"], "train", tiny, dataset=address + "/none", out_dir="b")
    refused(["missing", "dataset"], "train", tiny, dataset="hf://datasets/a/missing", out_dir="b")
    refused("OWNER/NAME", "train", tiny, dataset="hf://owner/rows", out_dir="b")
    hub.rows["../../outside.txt"] = b""
    refused("outside", "train", tiny, dataset=address, out_dir="b", env={"HF_HOME": "other"})
    hub.seen.clear()
    assert row("eval", m="out", env={"HF_HUB_OFFLINE": "1"})["tokens"] > 0
    assert not hub.seen


@pytest.mark.parametrize("command", [["sample"], ["eval", "--data=a.txt"], ["export", "-o=new"]])
def test_a_model_that_cannot_run_is_refused_before_its_weights(hub, command):
    config = hub.files["config.json"]
    hub.files["config.json"] = json.dumps(json.loads(config) | {"model_type": "mamba"}).encode()
    refused("mamba", *command, m="owner/tiny")
    hub.files |= {"config.json": config, "tokenizer.json": b'{"model": {"type": "Unigram"}}'}
    refused("Unigram", *command, m="owner/other")
    assert not any("safetensors" in name for _, name, _ in hub.seen)


@pytest.mark.parametrize("home", ["$PLACE/a", "${PLACE}a/$UNSET/${PLACE/$", "~/$WORD$WORD"])
def test_variables_in_the_caches_path_are_expanded(hub, monkeypatch, home):
    for name, value in {"PLACE": "there", "WORD": "$PLACE", "HOME": str(Path.cwd())}.items():
        monkeypatch.setenv(name, value)
    greedy("owner/tiny", env={"HF_HOME": home})
    expanded = os.path.expandvars(os.path.expanduser(home))  # As huggingface_hub does.
    assert Path(expanded, "hub/models--owner--tiny/refs/main").read_text() == COMMIT


def test_a_broken_transfer_is_resumed_while_it_advances(hub):
    hub.file_host.breaks = 8
    assert greedy("owner/tiny") == greedy(MODELS / "qwen2")
    assert "bytes=8000-" in [headers["Range"] for _, _, headers in hub.file_host.seen]


def test_info_needs_no_weights(hub):
    assert row("info", "owner/tiny")["n_layer"] == 2
    assert {name for method, name, _ in hub.seen if method == "GET"} == {"config.json"}


def test_refusals_say_what_to_do(hub):
    refused(["gated", "HF_TOKEN"], "sample", m="owner/gated")
    refused(["owner/missing", "check the name"], "sample", m="owner/missing")
    refused("HF_HUB_OFFLINE", "sample", m="owner/tiny", env={"HF_HUB_OFFLINE": "1"})
    refused("TRANSFORMERS_OFFLINE", "sample", m="owner/tiny", env={"TRANSFORMERS_OFFLINE": "1"})
    refused("token in HF_TOKEN", "sample", m="owner/tiny", env={"HF_TOKEN": "stale"})
    refused("no revision v9", "sample", m="owner/tiny@v9")
    refused("does not exist", "sample", m="owner/tiny@../up")
    refused("HF_HUB_ETAG_TIMEOUT", "sample", m="owner/tiny", env={"HF_HUB_ETAG_TIMEOUT": "soon"})


def test_other_variables_of_the_hubs_client(hub):
    Path("secret").write_text("filed\n")
    env = {"HF_TOKEN": "", "HF_TOKEN_PATH": "secret", "HUGGINGFACE_HUB_CACHE": "elsewhere"}
    run("info", "owner/tiny", env=env | {"HF_HUB_ETAG_TIMEOUT": "9" * 20})
    assert {headers["Authorization"] for _, _, headers in hub.seen} == {"Bearer filed"}
    assert Path("elsewhere", CACHE.name, "refs/main").exists()
    hub.seen.clear()
    run("info", "owner/tiny", env={"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"})
    assert {headers["Authorization"] for _, _, headers in hub.seen} == {None}


@pytest.mark.parametrize(
    ("variable", "name"),
    [("HF_HUB_ETAG_TIMEOUT", "config.json"), ("HF_HUB_DOWNLOAD_TIMEOUT", SHARD)],
)
def test_a_silent_server_is_asked_again_in_the_time_given(hub, variable, name):
    site = hub.file_host if name == SHARD else hub
    asked_again = []

    def silence():
        for _ in range(300):
            if [seen for _, seen, _ in site.seen].count(name) > 1:
                asked_again.append(True)
                break
            time.sleep(0.1)

    site.troubles[name] = map(operator.call, [silence])
    greedy("owner/tiny", env={variable: "1"})
    for _ in range(10):  # The silent thread looks ten times a second.
        time.sleep(0 if asked_again else 0.1)
    assert asked_again


def test_a_bad_part_never_becomes_a_blob(hub):
    good = hub.files[SHARD]
    blob = CACHE / "blobs" / sha256(good)
    hub.file_host.files[SHARD] = good[:-1] + bytes([good[-1] ^ 1])
    refused([SHARD, "SHA-256"], "sample", m="owner/tiny", status=1)
    assert not blob.exists()
    assert blob.with_suffix(".incomplete").read_bytes() == b""
    hub.file_host.files[SHARD] = good
    blob.with_suffix(".incomplete").write_bytes(b"left by another client")
    shutil.rmtree(CACHE / "snapshots")
    small = CACHE / "blobs" / version_of("config.json", hub.files["config.json"])
    small.rename(small.with_suffix(".incomplete")).write_bytes(bytes(9))
    assert greedy("owner/tiny") == greedy(MODELS / "qwen2")
    assert blob.read_bytes() == good


def test_a_download_waits_for_the_lock_of_the_hubs_client(hub):
    version = sha256(hub.files[SHARD])
    lock = CACHE.parent / ".locks" / CACHE.name / f"{version}.lock"
    lock.parent.mkdir(parents=True)
    with lock.open("w") as held, Path("said").open("w") as said:
        fcntl.flock(held, fcntl.LOCK_EX)
        process = start("sample", m="owner/tiny", k=1, device="cpu", stderr=said)
        wait_for(process, Path("said"), "Waiting for another process")
        (CACHE / "blobs" / version).write_bytes(hub.files[SHARD])
    assert process.wait(60) == 0
    assert SHARD not in [name for _, name, _ in hub.file_host.seen]


@pytest.mark.parametrize("header", [{"Retry-After": 1}, {"RateLimit": '"resolvers";r=0;t=1'}])
def test_a_rate_limit_is_waited_out(hub, header):
    hub.troubles["config.json"] = iter([(429, header)])
    assert "trying again in 1 s" in run("info", "owner/tiny").err


def test_a_long_rate_limit_is_no_bad_name(hub):
    hub.troubles["config.json"] = iter([(429, {"Retry-After": 3600})])
    refused(["limiting requests", "3600 s"], "info", "owner/tiny", status=1)


def test_only_the_hubs_word_marks_a_file_as_missing(hub):
    hub.troubles["generation_config.json"] = iter([(404, {})])
    hub.troubles["tokenizer_config.json"] = iter([(404, {"X-Error-Code": "RepoNotFound"})])
    refused("owner/tiny", "sample", m="owner/tiny")
    marks = set(files_in(CACHE / ".no_exist" / COMMIT))
    assert "adapter_config.json" in marks
    assert not marks & set(hub.troubles)


def test_a_model_stays_usable_offline_until_its_update_is_whole(hub):
    old, new, offline = greedy("owner/tiny"), greedy(MODELS / "gpt2"), {"HF_HUB_OFFLINE": "1"}
    assert old != new
    hub.others[NEWER], hub.refs["main"] = files_in(MODELS / "gpt2"), NEWER
    assert row("info", "owner/tiny")["model"] == "gpt2"
    hub.troubles["model.safetensors"] = itertools.repeat((500, {}))
    refused("500", "sample", m="owner/tiny")
    assert greedy("owner/tiny", env=offline) == old
    hub.troubles.clear()
    assert greedy("owner/tiny") == new
    assert greedy("owner/tiny", env=offline) == new
    assert greedy(f"owner/tiny@{COMMIT}", env=offline) == old


@pytest.mark.parametrize("revision", ["v2", "refs/pr/1", NEWER])
def test_a_revision_can_be_named(hub, revision):
    hub.others[NEWER] = files_in(MODELS / "gpt2")
    hub.refs |= {"v2": NEWER, "refs%2Fpr%2F1": NEWER}
    for offline in "01":
        ids = greedy(f"owner/tiny@{revision}", env={"HF_HUB_OFFLINE": offline})
        assert ids == greedy(MODELS / "gpt2")
    assert not (CACHE / "refs/main").exists()


@pytest.fixture
def adapter(hub):
    """A LoRA run in `out`, on a model from the hub."""
    Path("ids.bin").write_bytes(b"".join(bytes([i * i % 37, 0]) for i in range(900)))
    Path("tune.yaml").write_text(
        "{init_from: owner/tiny, dataset: ids.bin, out_dir: out, device: cpu, block_size: 16,"
        " batch_size: 4, max_iters: 10, eval_iters: 1, lora_rank: 2, learning_rate: 0.1}"
    )
    assert f"starting from owner/tiny@{COMMIT}" in run("train", "tune.yaml").err
    return files_in("out/last")


def test_a_run_keeps_its_commit_when_the_hub_moves_on(hub, adapter):
    config = json.loads(adapter["adapter_config.json"])
    assert (config["base_model_name_or_path"], config["revision"]) == ("owner/tiny", COMMIT)
    hub.others[NEWER], hub.refs["main"] = files_in(MODELS / "gpt2"), NEWER
    run("train", "tune.yaml", "--resume", max_iters=11)
    state = json.loads(Path("out/last/trainer.json").read_text())
    assert (state["step"], state["hub_model"]) == (11, f"owner/tiny@{COMMIT}")


@pytest.mark.parametrize("has_weights", [False, True])
def test_an_adapter_comes_from_the_hub(hub, adapter, has_weights):
    files = {name: body for name, body in adapter.items() if name.startswith("adapter_")}
    if has_weights:
        config = json.loads(files["adapter_config.json"]) | {"base_model_name_or_path": "a/missing"}
        files |= hub.files | {"adapter_config.json": json.dumps(config).encode()}
    hub.others["owner/tuned"] = files
    assert row("info", "owner/tuned")["n_layer"] == 2
    for offline in "01":
        assert greedy("owner/tuned", env={"HF_HUB_OFFLINE": offline}) == greedy("out/last")
    assert greedy("out/last") != greedy("owner/tiny")


def test_a_name_in_an_index_stays_in_its_folder(hub):
    index = {"weight_map": {"lm_head.weight": "../outside.safetensors"}}
    hub.files["model.safetensors.index.json"] = json.dumps(index).encode()
    refused("../outside.safetensors", "sample", m="owner/tiny")


def test_a_dataset_is_downloaded_once(hub, tiny):
    hub.file_host.files["story.txt"] = prose(2000).encode()
    for _ in range(2):
        run("train", tiny, "--overwrite", dataset=f"{hub.file_host.url}/story.txt", max_iters=1)
    assert [method for method, _, _ in hub.file_host.seen].count("GET") == 1
