"""A run is never lost, and a resumed one ends with the bytes of an uninterrupted one."""

import json
import random
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from program import (
    HAS_MPI,
    ROOT,
    command_line,
    metrics,
    mpirun,
    prose,
    refused,
    run,
    start,
    wait_for,
    weights,
)

pytestmark = pytest.mark.costly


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


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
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


def test_a_signal_cuts_an_evaluation_short_and_a_resume_makes_it(tiny):
    keys = {"lr_decay_iters": 20, "warmup_iters": 2}
    run("train", tiny, max_iters=10, **keys)
    process = start("train", tiny, "--resume", eval_iters=10**6, **keys)  # That takes hours.
    try:
        wait_for(process, Path("out/log.txt"), "iter 19:")
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    finally:
        process.kill()
    assert saved_step() == 20
    assert metrics("out", "step") == [0, 10]
    run("train", tiny, "--resume", **keys)
    run("train", tiny, out_dir="whole", **keys)
    assert_same_run("out", "whole")


def test_a_pipe_that_closes_ends_the_run_with_a_save(tiny):
    command = command_line(["train", tiny], {"max_iters": 10**6, "checkpoint_interval": 10**6})
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    while not process.stdout.readline().startswith(b"iter 3:"):
        assert process.poll() is None
    process.stdout.close()
    assert process.wait() == 128 + signal.SIGPIPE
    assert saved_step() == len(metrics("out", "iter"))


def test_a_run_outlives_its_terminal_under_nohup_and_output_that_fails(tiny):
    detached = ["sh", "-c", 'exec nohup "$@" >/dev/full', "-"]
    process = start("train", tiny, prefix=detached, max_iters=300, eval_interval=300)
    wait_for(process, Path("out/log.txt"), "iter 0:")
    process.send_signal(signal.SIGHUP)
    assert process.wait() == 0
    assert saved_step() == 300


def saved_step():
    """Of the checkpoint that a resume would find, or 0."""
    for file in (Path("out/last/trainer.json"), Path("out/last.being-replaced/trainer.json")):
        if file.exists():
            return json.loads(file.read_text())["step"]
    return 0


def kill_session(process):
    """Ranks that were just starting may slip past one round."""
    alive = ["pkill", "-KILL", "--session", str(process.pid), "--runstates", "D,R,S"]
    while subprocess.run(alive).returncode == 0:
        time.sleep(0.005)
    assert process.wait() == -signal.SIGKILL


@pytest.mark.parametrize("kind", ["none", "host", "nvme", "ranks"])
def test_25_kills_at_random_moments_lose_nothing(tiny, kind, pytestconfig):
    if kind == "ranks" and not HAS_MPI:
        pytest.skip("this build has no MPI")
    keys = {"prefix": mpirun(2), "shard_optimizer": True} if kind == "ranks" else {"offload": kind}
    keys |= {"dropout": 0.1, "checkpoint_interval": 2, "eval_interval": 6, "threads": 1}
    keys |= {"resume": "auto", "warmup_iters": 5, "lr_decay_iters": 100}
    moments, step, start_up = random.Random(kind), 0, 0
    for kill in range(8 if pytestconfig.getoption("--thin") else 25):
        began = time.monotonic()
        process = start("train", tiny, max_iters=10**6, **keys)
        if kill % 4 == 3:
            time.sleep(moments.uniform(0, start_up))
        else:  # Going on from the checkpoint shows that it is whole.
            wait_for(process, Path("out/log.txt"), f"iter {step + 3}:")
            start_up = time.monotonic() - began
            time.sleep(moments.uniform(0, 0.04))
        kill_session(process)
        assert saved_step() >= step
        step = saved_step()
    assert step > 0
    run("train", tiny, max_iters=step + 3, **keys)
    run("train", tiny, max_iters=step + 3, out_dir="whole", **keys)
    assert_same_run("out", "whole")
    assert (
        Path("out/best/model.safetensors").read_bytes()
        == Path("whole/best/model.safetensors").read_bytes()
    )


def test_a_crash_between_the_renames_is_recovered(tiny):
    run("train", tiny)
    before = weights("out")
    Path("out/last").rename("out/last.being-replaced")
    Path("out/last.being-written").mkdir()
    Path("out/last.being-written/model.safetensors").write_bytes(before[:100])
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


def test_a_disk_too_small_for_the_checkpoints_is_refused_at_the_start(tiny):
    Path("disk").mkdir()
    mount = 'mount -t tmpfs -o size=1m none disk && exec "$@"'
    on_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "-"]
    if not shutil.which("unshare") or subprocess.run([*on_small_disk, "true"]).returncode != 0:
        pytest.skip("this system allows no private mounts")
    keys = {"out_dir": "disk/out", "prefix": on_small_disk}
    run("train", tiny, **keys)
    for more in ({"n_layer": 3}, {"offload": "nvme"}):
        refused(["checkpoints need", "free"], "train", tiny, **keys, **more)


def test_damage_is_named(tiny):
    run("train", tiny)
    file = sorted(Path("out/last").glob("optimizer_*"))[0]
    whole = file.read_bytes()
    file.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    refused([file.name, "checksum"], "train", tiny, "--resume")
    file.write_bytes(whole[:-9])
    refused([file.name, "truncated"], "train", tiny, "--resume")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_damage_to_a_model_stops_its_use(tiny, name):
    run("train", tiny)
    with Path("out/best", name).open("ab") as file:
        file.write(b" ")
    for command in ("sample", "eval"):
        refused([name, "checksum"], command, "-m", "out")


def test_a_resume_says_what_changed(tiny):
    run("train", tiny)
    refused(["n_layer was 2", "3"], "train", tiny, "--resume", n_layer=3)
    refused("batch_size", "train", tiny, "--resume", batch_size=8)
    Path("text.txt").write_text(prose(3000, seed=1))
    refused(["text.txt", "changed"], "train", tiny, "--resume")
    refused(["text.txt", "changed"], "eval", "-m", "out")


def test_the_saved_config_repeats_a_resumed_run(tiny):
    run("train", tiny)
    run("train", tiny, "--resume", max_iters=25)
    run("train", "out/config.yaml", out_dir="again")
    assert weights("again") == weights("out")


def test_starting_afresh_keeps_the_models_that_were_there(tiny):
    run("train", tiny)
    before = weights("out")
    best = Path("out/best/model.safetensors").read_bytes()
    Path("out/last/backspool.json").unlink()
    assert "best.earlier1" in run("train", tiny, resume="auto", max_iters=1).err
    assert Path("out/last.earlier1/model.safetensors").read_bytes() == before
    assert Path("out/best.earlier1/model.safetensors").read_bytes() == best
    Path("out/best/backspool.json").unlink()  # As someone would who edits the model.
    run("train", tiny, "--resume", max_iters=20)
    assert Path("out/best.earlier2/model.safetensors").exists()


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
    names = ["notes.txt", "last/notes.txt", "last.old/notes.txt", "best.new/x", "config.yaml.new"]
    notes = [Path("out", name) for name in names]
    for file in notes:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    run("train", tiny, "--overwrite", max_iters=5)
    assert metrics("out", "iter") == list(range(5))
    assert [file.read_text() for file in notes] == ["mine"] * len(notes)


def test_divergence_never_reaches_a_checkpoint(tiny):
    keys = {"learning_rate": 1e12, "optimizer": "sgd", "grad_clip": 0, "eval_interval": 0}
    refused(
        ["diverged at iter", "not finite"], "train", tiny, checkpoint_interval=1, status=1, **keys
    )
    saved = weights("out")
    values = memoryview(saved[8 + int.from_bytes(saved[:8], "little") :]).cast("f")
    assert all(abs(value) < float("inf") for value in values)


def test_weights_that_are_not_numbers_are_named(tiny):
    run("train", tiny)
    Path("out/last/backspool.json").unlink()
    Path("out/last/model.safetensors").write_bytes(weights("out")[:-4] + b"\xff" * 4)
    refused("not a number", "eval", "-m", "out/last", status=1)
    words = ["at step 0", "the norm of", "starts from"]
    refused(words, "train", tiny, init_from="out/last", out_dir="next", status=1)


def test_version_1_files_resume_as_they_did():
    shutil.copytree(ROOT / "tests/fixtures/version_1", ".", dirs_exist_ok=True)
    run("train", "run.yaml", "--resume", out_dir="run", max_iters=10)
    then = [json.loads(line)["loss"] for line in Path("losses.jsonl").read_text().splitlines()]
    assert metrics("run", "loss") == pytest.approx(then[5:], abs=1e-5)
