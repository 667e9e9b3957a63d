"""What a fine-tune has learnt survives an export, a base that changes, and a sweep that stops."""

import json
import shutil
import signal
import struct
from pathlib import Path

import pytest
from program import ROOT, metrics, refused, row, rows, run, start, wait_for


@pytest.fixture
def base(tiny):
    run("train", tiny, out_dir="first", model="llama", max_iters=100)
    run("export", m="first", o="base", weights="bfloat16")


def header_of(file):
    data = Path(file).read_bytes()
    size = struct.unpack_from("<Q", data)[0]
    return json.loads(data[8 : 8 + size]), 8 + size


def stored_type(folder):
    return header_of(f"{folder}/model.safetensors")[0]["model.norm.weight"]["dtype"]


@pytest.mark.parametrize(("rate", "expected"), [(0, "BF16"), (2e-5, "F32"), (5e-4, "F16")])
def test_an_export_is_as_wide_as_its_adapter_needs(tiny, base, rate, expected):
    run("train", tiny, init_from="base", lora_rank=4, learning_rate=rate)
    run("export", m="out/last", o="merged")
    assert stored_type("merged") == expected
    before, after, merged = (
        row("eval", m=name, data="text.txt", split="train")["loss"]
        for name in ("base", "out/last", "merged")
    )
    assert abs(merged - after) <= 0.02 * (before - after)
    run("export", m="out/last", o="default/a.gguf")
    named = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}[expected]
    run("export", m="out/last", o="named/a.gguf", weights=named)
    assert Path("default/a.gguf").read_bytes() == Path("named/a.gguf").read_bytes()


@pytest.mark.parametrize("part", ["middle", "config"])
def test_an_adapter_refuses_a_base_that_has_changed_anywhere(tiny, part):
    run("train", tiny, out_dir="first", model="llama", n_hidden=2048, max_iters=1)
    run("export", m="first", o="base")
    run("train", tiny, init_from="base", lora_rank=2, max_iters=1)
    config = json.loads(Path("base/config.json").read_text())
    Path("base/config.json").write_text(json.dumps(dict(reversed(config.items()))))
    run("eval", m="out")
    if part == "config":
        Path("base/config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    else:
        header, start_of_data = header_of("base/model.safetensors")
        ends = header["model.layers.0.mlp.up_proj.weight"]["data_offsets"]
        with open("base/model.safetensors", "r+b") as file:
            file.seek(start_of_data + sum(ends) // 2)
            file.write(struct.pack("<f", 0.5))
    for command in (
        ["eval"],
        ["sample"],
        ["export", "-o", "merged"],
        ["train", "--dataset=text.txt"],
    ):
        refused(["has changed", "--base"], *command, m="out")
    refused("has changed", "train", "--resume", out_dir="out", base="base")
    assert "trained on other weights" in run("export", m="out", o="merged", base="base").err


def test_an_adapter_and_a_sweep_of_the_first_release_go_on():
    """The sweep has also moved, and it keeps the defaults that it began with."""
    shutil.copytree(ROOT / "tests/fixtures/tuned_1", ".", dirs_exist_ok=True)
    assert "warning" not in run("eval", m="swept/seed1", data="text.txt", base="base").err
    shutil.copytree("swept/seed1", "alone")
    assert "skipped" in run("sweep", "sweep.yaml", max_iters=5).err
    run("sweep", "sweep.yaml", max_iters=20, seed="1,2")
    run("train", "--resume", out_dir="alone", base="base", max_iters=20, dataset="text.txt")
    expected = json.loads(Path("losses.jsonl").read_text().splitlines()[-1])["val_loss"]
    for folder in ("swept/seed1", "alone"):
        assert metrics(folder, "val_loss")[-1] == pytest.approx(expected, abs=1e-5)
    assert set(metrics("swept/seed2", "lr")) == {6e-4}


def sweep_over(swept, more=""):
    Path("sweep.yaml").write_text(f"base: tiny.yaml\n{more}\nsweep: {swept}\nsample: {{k: 2}}\n")
    return "sweep", "sweep.yaml"


def test_a_sweep_stopped_in_its_first_run_notices_other_weights(tiny, base):
    sweep = sweep_over("{seed: [1]}", "init_from: base\nmax_iters: 100000")
    process = start(*sweep)
    wait_for(process, Path("out/seed1/log.txt"), "iter 1:")
    process.send_signal(signal.SIGINT)
    assert process.wait(120) == 130
    shutil.rmtree("base")
    run("export", m="first", o="base", weights="float16")
    refused("the model base has changed", *sweep)


def test_a_lora_sweep_goes_on_after_its_project_has_moved(tiny, base, monkeypatch):
    sweep = sweep_over("{seed: [1]}", "init_from: base\nlora_rank: 2")
    Path("old").mkdir()
    for name in ("tiny.yaml", "text.txt", "sweep.yaml", "base"):
        Path(name).rename(f"old/{name}")
    monkeypatch.chdir("old")
    run(*sweep)
    Path.cwd().rename(Path.cwd().with_name("new"))
    Path("sweep.yaml").write_text(Path("sweep.yaml").read_text().replace("{k: 2", "{k: 3"))
    assert "skipped" in run(*sweep).err
    assert "from step 20" in run(*sweep, max_iters=30).err


def test_a_new_key_at_its_old_value_keeps_the_finished_runs(tiny):
    before = rows(*sweep_over("{seed: [1, 2]}"))
    sweep = sweep_over("{dropout: [0, 0.1], seed: [1, 2]}")
    assert run(*sweep).err.count("skipped") == 2
    assert [r["val_loss"] for r in rows(*sweep)[:2]] == [r["val_loss"] for r in before]
    assert len(list(Path("out").glob("*/last"))) == 4


def test_a_stop_leaves_no_half_sample(tiny):
    """Drawing takes most of this run's time, so the signal comes before or during a sample."""
    keys = {"sample_interval": 1, "block_size": 128, "batch_size": 1, "eval_interval": 0}
    for attempt in range(3):
        process = start("train", tiny, out_dir=attempt, max_iters=100000, **keys)
        wait_for(process, Path(f"{attempt}/log.txt"), "iter 1:")
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 130
        samples = Path(f"{attempt}/samples.txt").read_text().split("=== step ")[1:]
        assert len({len(sample.partition("===")[2]) for sample in samples}) == 1


def test_the_best_loss_of_a_sweep_is_that_of_a_saved_model(tiny, base):
    table = rows(*sweep_over("{learning_rate: [1, 2]}", "init_from: base"))
    for result in table:
        folder = f"out/learning_rate{result['learning_rate']}"
        saved = json.loads(Path(folder, "best/trainer.json").read_text())["best_val_loss"]
        assert result["best_val_loss"] == pytest.approx(saved, abs=1e-5)
        assert saved > metrics(folder, "val_loss")[0]
    assert "training made it worse" in Path("out/report.md").read_text()
