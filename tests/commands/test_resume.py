"""A run is never lost, and a resumed one ends with the bytes of an uninterrupted one."""

import json
import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
from program import ROOT, metrics, prose, refused, run, start, wait_for, weights

LONG = {"max_iters": 150, "dropout": 0.1, "checkpoint_interval": 5, "eval_interval": 30}


def assert_same_run(out_dir, whole):
    assert weights(out_dir) == weights(whole)
    for key in ("iter", "loss", "step", "val_loss"):
        assert metrics(out_dir, key) == metrics(whole, key)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "adagrad"])
def test_a_longer_run_keeps_its_schedule(tiny, optimizer):
    run("train", tiny, optimizer=optimizer, dropout=0.1)
    run("train", tiny, "--resume", optimizer=optimizer, dropout=0.1, max_iters=30, threads=1)
    keys = {"max_iters": 30, "lr_decay_iters": 20, "warmup_iters": 2, "out_dir": "whole"}
    run("train", tiny, optimizer=optimizer, dropout=0.1, **keys)
    assert_same_run("out", "whole")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_current_step(tiny, number):
    endless = {"max_iters": 10**6, "checkpoint_interval": 10**6, "lr_decay_iters": 50}
    process = start("train", tiny, **endless)
    wait_for(process, Path("out/log.txt"), "iter 5:")
    process.send_signal(number)
    assert process.wait() == 128 + number
    keys = endless | {"max_iters": len(metrics("out", "iter")) + 7, "warmup_iters": 100}
    run("train", tiny, "--resume", **keys)
    run("train", tiny, out_dir="whole", **keys)
    assert_same_run("out", "whole")


def test_kills_at_random_moments_lose_nothing(tiny):
    """$KILLS asks for more of them."""
    run("train", tiny, out_dir="whole", **LONG)
    moments = random.Random(0)
    for kill in range(int(os.environ.get("KILLS", "8"))):
        out_dir = f"out{kill // 8}"
        process = start("train", tiny, resume="auto", out_dir=out_dir, **LONG)
        time.sleep(moments.uniform(0.01, 0.2))
        process.kill()
        assert process.wait() in (0, -signal.SIGKILL)
    for out_dir in Path().glob("out*"):
        run("train", tiny, resume="auto", out_dir=out_dir, **LONG)
        assert_same_run(out_dir, "whole")


def test_a_crash_between_the_renames_is_recovered(tiny):
    run("train", tiny)
    before = weights("out")
    Path("out/last").rename("out/last.old")
    Path("out/last.new").mkdir()
    Path("out/last.new/model.safetensors").write_bytes(before[:100])
    run("train", tiny, "--resume", max_iters=21)
    assert metrics("out", "iter") == list(range(21))
    assert sorted(path.name for path in Path("out").glob("last*")) == ["last"]


def test_a_full_disk_leaves_the_last_checkpoint(tiny):
    run("train", tiny)
    before = weights("out")

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2,) * 2)

    refused(
        "safetensors", "train", tiny, "--resume", max_iters=30, status=1, preexec_fn=limit_files
    )
    assert weights("out") == before
    run("train", tiny, "--resume", max_iters=30)
    assert metrics("out", "iter") == list(range(30))


def test_damage_is_named(tiny):
    run("train", tiny)
    file = sorted(Path("out/last").glob("optimizer_*"))[0]
    whole = file.read_bytes()
    file.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    refused([file.name, "checksum"], "train", tiny, "--resume")
    file.write_bytes(whole[:-9])
    refused([file.name, "truncated"], "train", tiny, "--resume")


def test_a_resume_says_what_changed(tiny):
    run("train", tiny)
    refused(["n_layer was 2", "3"], "train", tiny, "--resume", n_layer=3)
    refused("batch_size", "train", tiny, "--resume", batch_size=8)
    Path("text.txt").write_text(prose(3000, seed=1))
    refused(["text.txt", "changed"], "train", tiny, "--resume")


def test_two_runs_cannot_share_a_folder(tiny):
    process = start("train", tiny, max_iters=10**6, threads=1)
    try:
        wait_for(process, Path("out/log.txt"), "iter 0:")
        refused("in use", "train", tiny, "--overwrite")
    finally:
        process.kill()
        process.wait()


def test_overwrite_removes_only_what_backspool_wrote(tiny):
    run("train", tiny)
    refused(["--resume", "--overwrite"], "train", tiny)
    notes = [Path("out/notes.txt"), Path("out/last/notes.txt")]
    for file in notes:
        file.write_text("mine")
    run("train", tiny, "--overwrite", max_iters=5)
    assert metrics("out", "iter") == list(range(5))
    assert [file.read_text() for file in notes] == ["mine", "mine"]


def test_divergence_never_reaches_a_checkpoint(tiny):
    keys = {"learning_rate": 1e12, "optimizer": "sgd", "grad_clip": 0, "eval_interval": 0}
    refused(
        ["diverged at iter", "not finite"], "train", tiny, checkpoint_interval=1, status=1, **keys
    )
    saved = weights("out")
    values = memoryview(saved[8 + int.from_bytes(saved[:8], "little") :]).cast("f")
    assert all(abs(value) < float("inf") for value in values)


def test_version_1_files_resume_as_they_did():
    shutil.copytree(ROOT / "tests/fixtures/version_1", ".", dirs_exist_ok=True)
    run("train", "run.yaml", "--resume", out_dir="run", max_iters=10)
    then = [json.loads(line)["loss"] for line in Path("losses.jsonl").read_text().splitlines()]
    assert metrics("run", "loss") == pytest.approx(then[5:], abs=1e-5)
