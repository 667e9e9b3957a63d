"""What people and other programs do to a run's folder loses no model."""

import json
import os
import pty
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from program import (
    MODELS,
    attempt,
    command_line,
    metrics,
    refused,
    row,
    run,
    start,
    wait_for,
    weights,
)

ENDLESS = {"max_iters": 10**6, "eval_interval": 1, "eval_iters": 1, "threads": 1}


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}


def state(checkpoint):
    return json.loads(Path(checkpoint, "trainer.json").read_text())


def works(prefix):
    return shutil.which(prefix[0]) and attempt("--version", prefix=prefix).returncode == 0


@pytest.fixture
def live(tiny):
    """Starts a run that saves at every step."""
    processes = []

    def begin(**keys):
        processes.append(start("train", tiny, **ENDLESS, **keys))
        wait_for(processes[-1], Path("out/log.txt"), "iter 3:")
        return processes[-1]

    yield begin
    for process in processes:
        process.kill()
        process.wait()


@pytest.mark.parametrize("name", ["last", "best"])
@pytest.mark.parametrize("how", ["--resume", "--overwrite"])
def test_a_linked_archive_is_left_whole(tiny, name, how):
    run("train", tiny, max_iters=5)
    Path("out", name).rename("archive")
    Path("archive/notes.txt").write_text("mine")
    Path("out", name).symlink_to("../archive")
    before = contents("archive")
    run("train", tiny, how)
    assert contents("archive") == before
    assert state(f"out/{name}")["step"] == 20
    assert not Path("out", name).is_symlink()


def test_a_link_that_leads_nowhere_and_a_copy_of_hard_links(tiny):
    run("train", tiny, max_iters=5)
    shutil.copytree("out", "archive", copy_function=os.link)
    before = contents("archive"), contents("archive/last")
    shutil.rmtree("out/best")
    Path("out/best").symlink_to("nowhere")
    run("train", tiny, "--resume")
    assert (contents("archive"), contents("archive/last")) == before
    assert state("out/best")["step"] == 20


def test_a_file_of_the_user_outlives_one_of_its_name(tiny):
    run("train", tiny, max_iters=5)
    shutil.rmtree("out/best")
    Path("out/best").mkdir()
    Path("out/best/model.safetensors").write_text("mine")
    run("train", tiny, "--resume")
    assert Path("out/best/model.safetensors.earlier1").read_text() == "mine"


def stop_after_more_steps(process, log):
    wait_for(process, log, f"iter {log.read_text().count('iter ') + 3}:")
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130


def test_a_run_follows_its_folder_through_a_rename(tiny, live):
    process = live(sample_interval=1, tensorboard=True)
    Path("out").rename("first")
    run("train", tiny, seed=2)
    second = contents("out"), contents("out/last"), contents("out/best")
    stop_after_more_steps(process, Path("first/log.txt"))
    assert (contents("out"), contents("out/last"), contents("out/best")) == second
    steps = len(metrics("first", "iter"))
    assert state("first/last")["step"] == steps
    run("train", tiny, "--resume", out_dir="first", max_iters=steps + 1)


def test_a_sweep_whose_folder_is_renamed_leaves_its_name_alone(tiny):
    Path("sweep.yaml").write_text("base: tiny.yaml\nsweep: {seed: [1]}\n")
    process = start("sweep", "sweep.yaml", max_iters=300, threads=1)
    try:
        wait_for(process, Path("out/seed1/log.txt"), "iter 3:")
        process.send_signal(signal.SIGSTOP)
        Path("out").rename("first")
        run("sweep", "sweep.yaml", max_iters=2)
        second = contents("out"), contents("out/seed1"), contents("out/seed1/last")
    finally:
        process.send_signal(signal.SIGCONT)
    process.wait()
    assert (contents("out"), contents("out/seed1"), contents("out/seed1/last")) == second
    run("sweep", "sweep.yaml", max_iters=300, out_dir="first")
    assert metrics("first/seed1", "iter") == list(range(300))


def test_a_run_whose_folder_is_removed_saves_beside_it(tiny):
    process = start("train", tiny, max_iters=10**6, eval_interval=10**6, threads=1)
    try:
        wait_for(process, Path("out/log.txt"), "iter 3:")
        shutil.rmtree("out")
        run("train", tiny, seed=2)
        second = weights("out")
    finally:
        process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert weights("out") == second
    steps = state("out.rescued1/last")["step"]
    run("train", tiny, "--resume", out_dir="out.rescued1", max_iters=steps + 1)


@pytest.mark.parametrize("is_damaged", [False, True])
def test_resuming_from_an_older_last_keeps_a_better_best(tiny, is_damaged):
    keys = {"eval_interval": 5, "decay_lr": False, "learning_rate": 1e-3}
    run("train", tiny, max_iters=5, **keys)
    shutil.copytree("out/last", "older")
    run("train", tiny, "--resume", max_iters=40, **keys)
    shutil.rmtree("out/last")
    Path("older").rename("out/last")
    best, least = contents("out/best"), state("out/best")["best_val_loss"]
    if is_damaged:
        Path("out/best/model.safetensors").write_text("")
    run("train", tiny, "--resume", max_iters=10, **keys)
    first, second = metrics("out", "val_loss")[1:]
    assert least < second < first
    assert (contents("out/best") == best) != is_damaged
    assert state("out/last")["best_val_loss"] == (second if is_damaged else least)


@pytest.mark.parametrize(
    "leftover", ["best.being-written", "last.being-replaced", "step_25.being-written"]
)
def test_leftovers_of_a_killed_save_are_room(tiny, leftover):
    run("train", tiny, out_dir="saved")
    Path("disk").mkdir()
    Path("manifest").write_text('{"files": {"model.bin": {}}}')
    script = f"""mount -t tmpfs -o size=1200k none disk && cp -r saved disk/out || exit
        mkdir disk/out/{leftover} && cp manifest disk/out/{leftover}/backspool.json
        cat /dev/zero >disk/out/{leftover}/model.bin
        exec "$@"
    """
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "-"]
    if not works(prefix):
        pytest.skip("this system allows no private mounts")
    result = run("train", tiny, resume="auto", max_iters=30, out_dir="disk/out", prefix=prefix)
    assert "step 30" in result.out


def test_a_live_run_can_be_read(tiny, live):
    process = live()
    for _ in range(15):
        for model in ("out", "out/last"):
            assert row("sample", m=model, p="the", k=1, threads=1, device="cpu")["text"]
        assert row("eval", m="out/last", limit=8, threads=1, device="cpu")["tokens"] == 8
        run("train", tiny, "--overwrite", init_from="out/last", out_dir="tuned", max_iters=0)
    assert process.poll() is None


@pytest.fixture
def unprivileged():
    """What goes before a command so that permissions bind it, even as root."""
    prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else ["env"]
    if not works(prefix):
        pytest.skip("root cannot give up its privileges here")
    return prefix


def test_a_read_only_checkpoint_resumes_and_is_kept(tiny, unprivileged):
    run("train", tiny, max_iters=5)
    before = contents("out/last")
    subprocess.run(["chmod", "-R", "a-w", "out"], check=True)
    refused(["out", "read-only"], "train", tiny, "--resume", prefix=unprivileged)
    Path("out").chmod(0o755)
    run("train", tiny, "--resume", prefix=unprivileged)
    assert metrics("out", "iter") == list(range(20))
    assert state("out/last")["step"] == 20
    assert contents("out/last.earlier1") == before


def test_best_names_no_local_path(tiny, tmp_path, monkeypatch):
    Path("work/data").mkdir(parents=True)
    shutil.copy("text.txt", "work/data/inside.txt")
    run("train", tiny, max_iters=1, out_dir="base")
    monkeypatch.chdir("work")
    paths = {"dataset": "data/inside.txt", "val_dataset": tmp_path / "text.txt"}
    run(
        "train",
        tiny,
        init_from=tmp_path / "base",
        out_dir=tmp_path / "out",
        keep_interval=20,
        **paths,
    )
    for name, content in contents(tmp_path / "out/best").items():
        assert tmp_path.name.encode() not in content, name
    config = state(tmp_path / "out/best")["config"]
    assert (config["dataset"], config["val_dataset"]) == (["data/inside.txt"], ["text.txt"])
    monkeypatch.chdir("data")  # The run still finds its data, from anywhere.
    assert state(tmp_path / "out/step_20")["config"] == config
    assert row("eval", m=tmp_path / "out/step_20")["tokens"] > 0
    own = row("eval", m=tmp_path / "out")
    assert own["loss"] == row("eval", m=tmp_path / "out", data=tmp_path / "text.txt")["loss"]


OBEYED = "\x1b]0;title\x07\x1b[2J\x9b2J\u202e"


def assert_harmless(text):
    assert "title" in text
    assert not set(text) & set("\x1b\x07\x9b\u202e")


def test_escape_characters_stay_out_of_messages(tiny):
    assert_harmless(attempt("train", tiny, dataset=f"a{OBEYED}".replace("[", "")).err)
    shutil.copytree(MODELS / "llama", "model")
    Path("model/config.json").write_text(json.dumps({"model_type": OBEYED}))
    assert_harmless(attempt("sample", m="model").err)
    assert_harmless(attempt("sample", m=os.fsdecode(b"title\x9b/\xff/x")).err)


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_terminal_gets_escapes_and_a_pipe_gets_the_text(flags):
    arguments = ["tokenize", "--decode", *flags]
    keys = {"m": "byte", "p": " ".join(map(str, OBEYED.encode()))}
    reader, terminal = pty.openpty()
    subprocess.run(command_line(arguments, keys), stdout=terminal, check=True)
    shown = os.read(reader, 4096).decode()
    os.close(reader)
    os.close(terminal)
    assert_harmless(shown)
    piped = run(*arguments, **keys).out
    assert json.loads(shown) == json.loads(piped) if flags else piped == OBEYED + "\n"


def test_best_is_chosen_on_the_same_rows_after_a_resume(tiny):
    keys = {"lr_decay_iters": 30, "warmup_iters": 0, "eval_iters": 20}
    run("train", tiny, out_dir="whole", max_iters=30, **keys)
    run("train", tiny, max_iters=10, **keys)
    for end in (20, 30):
        run("train", tiny, resume=True, max_iters=end, **keys | {"eval_iters": 1})
    states = [json.loads(Path(out, "best/trainer.json").read_text()) for out in ("out", "whole")]
    assert states[0]["best_val_loss"] == states[1]["best_val_loss"]


def test_a_copys_config_does_not_write_to_the_original(tiny):
    run("train", tiny, max_iters=1)
    shutil.copytree("out", "copy")
    refused(["another", "--out_dir"], "train", "copy/config.yaml", resume=True, max_iters=2)
    run("train", "copy/config.yaml", resume=True, max_iters=2, out_dir="copy")
    run("train", "out/config.yaml", resume=True, max_iters=2)


@pytest.mark.parametrize("dataset", [".", "*.txt"])
def test_a_run_beside_its_data_does_not_read_its_own_files(tiny, dataset):
    run("train", tiny, dataset=dataset, out_dir=".", max_iters=1)
    run("export", m=".", o="mine")
    run("train", tiny, dataset=dataset, out_dir=".", max_iters=2, resume=True)


def test_keys_and_models_that_go_unused_are_named(tiny):
    assert "lora_rank is not set" in run("train", tiny, max_iters=1, lora_alpha=8).err
    run("export", m="out", o="own")
    assert "init_from is not used" in run("train", tiny, resume=True, init_from="own").err
    run("train", tiny, init_from="own", out_dir="own")
    assert "own/last" in run("sample", m="own", k=1).err
