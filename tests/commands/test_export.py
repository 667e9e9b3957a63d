"""Where an export goes: it replaces nothing, and leaves nothing unfinished."""

import fcntl
import os
import signal
from pathlib import Path

import pytest
from program import MODELS, refused, row, run, start
from serving import until

MODEL = MODELS / "llama"


@pytest.fixture
def slow(tiny):
    """A model whose export takes long enough to be caught in the middle."""
    keys = {"n_embd": 512, "n_layer": 8, "max_iters": 0, "eval_iters": 1, "optimizer": "sgd"}
    run("train", tiny, **keys)

    def begin():
        process = start("export", m="out", o="a.gguf", weights="q4_0", threads=1)
        until(Path("a.gguf.being-written/output").exists)
        process.send_signal(signal.SIGSTOP)
        return process

    return begin


def test_an_empty_folder_is_filled_where_it_is():
    Path("private/lost+found").mkdir(parents=True)
    os.chmod("private", 0o700)
    os.symlink("private", "link")
    before = os.stat("private")
    run("export", m=MODEL, o="link")
    run("export", m=MODEL, o="new")
    after = os.stat("private")
    assert (after.st_ino, after.st_mode) == (before.st_ino, before.st_mode)
    assert set(os.listdir("private")) == {"lost+found", *os.listdir("new")}
    assert row("info", "private") == row("info", MODEL)
    refused("already exists", "export", m=MODEL, o="link")


def test_only_an_abandoned_export_is_taken_over():
    Path("a.being-written/output").mkdir(parents=True)
    Path("a.being-written/output/stale").touch()
    with open("a.being-written/lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        refused("another export", "export", m=MODEL, o="a")
    assert Path("a.being-written/output/stale").exists()
    run("export", m=MODEL, o="a")
    assert os.listdir() == ["a"] and "stale" not in os.listdir("a")


def test_a_file_that_appears_meanwhile_is_kept(slow):
    process = slow()
    Path("a.gguf").write_text("mine")
    process.send_signal(signal.SIGCONT)
    assert process.wait(120) == 2
    assert [(path.name, path.read_text()) for path in Path().glob("a.*")] == [("a.gguf", "mine")]


def test_a_signal_leaves_nothing(slow):
    process = slow()
    process.send_signal(signal.SIGTERM)
    process.send_signal(signal.SIGCONT)
    assert process.wait(120) == 128 + signal.SIGTERM
    assert not list(Path().glob("a.*"))
