import json
import math
import re
import struct
from pathlib import Path
from xml.etree import ElementTree

import pytest
from program import DEVICES, MODELS, PROGRAM, ROOT, metrics, prose, refused, row, rows, run, weights


@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_a_run_learns_and_leaves_its_files(tiny, model, device):
    result = run("train", tiny, model=model, device=device, max_iters=60)
    losses = metrics("out", "val_loss")
    assert losses[0] == pytest.approx(math.log(len(set(prose(3000)))), abs=0.2)
    assert losses[-1] < 0.75 * losses[0]
    assert metrics("out", "iter") == list(range(60))
    assert metrics("out", "step") == list(range(0, 61, 10))
    assert result.out == Path("out/log.txt").read_text()
    assert ElementTree.parse("out/loss.svg").getroot().tag.endswith("svg")
    assert row("eval", m="out", device=device)["loss"] == pytest.approx(min(losses), abs=0.3)
    assert len(row("sample", m="out", p="the ", k=40, device=device)["text"]) == 40


def test_the_schedule_warms_up_and_follows_a_cosine(tiny):
    run("train", tiny, warmup_iters=4, lr_decay_iters=14, min_lr=1e-3)
    expected = [1e-2 * (i + 1) / 5 for i in range(4)]
    expected += [1e-3 + 9e-3 * (1 + math.cos(math.pi * i / 10)) / 2 for i in range(11)]
    assert metrics("out", "lr") == pytest.approx(expected + [1e-3] * 5)


def test_the_saved_config_repeats_the_run(tiny):
    run("train", tiny, dropout=0.1, model="llama")
    run("train", "out/config.yaml", out_dir="again")
    assert weights("out") == weights("again")


def test_token_files_train_like_their_text(tiny):
    run("train", tiny)
    run("prepare", "text.txt", "--tokenizer", "char", "-o", "tokens")
    run("train", tiny, dataset="tokens", out_dir="prepared")
    ids = Path("tokens/train.bin").read_bytes()[1024:]
    vocab_size = len(set(prose(3000)))
    Path("bare.bin").write_bytes(ids)
    run("train", tiny, dataset="bare.bin", vocab_size=vocab_size, out_dir="bare")
    count = len(ids) // 2
    header = struct.pack("<256i", 20240801, 7, count, *[0] * 253)
    Path("wide.bin").write_bytes(
        header + struct.pack(f"<{count}I", *struct.unpack(f"<{count}H", ids))
    )
    run("train", tiny, dataset="wide.bin", vocab_size=vocab_size, out_dir="wide")
    assert weights("out") == weights("prepared") == weights("bare") == weights("wide")


def test_a_split_of_one_window_is_legal(tiny):
    Path("short.txt").write_text("abcdefghijklmnopq")
    run("train", tiny, dataset="short.txt", val_dataset="short.txt")
    assert metrics("out", "val_loss")[-1] < 1.5


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"n_layers": 3}, ["n_layers", "n_layer"]),
        ({"n_embd": 30}, ["n_embd", "n_head"]),
        ({"n_kv_head": 3, "model": "llama"}, ["n_kv_head"]),
        ({"dataset": "missing.txt"}, ["missing.txt"]),
        ({"block_size": 100_000}, ["too short", "block_size"]),
        ({"dataset": "ids.bin", "vocab_size": 50}, ["ids.bin", "77", "50"]),
        ({"device": "cuda:63"}, ["cuda"]),
        ({"device": "hip:63"}, ["hip"]),
        ({"learning_rate": "fast"}, ["learning_rate", "fast"]),
        ({"dropout": 1}, ["dropout"]),
        ({"resume": "true"}, ["no checkpoint"]),
        ({"init_from": MODELS / "llama"}, ["n_embd", "16"]),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tiny, keys, words):
    Path("ids.bin").write_bytes(struct.pack("<400H", *[1] * 399, 77))
    refused(words, "train", tiny, **keys)
    assert not Path("out").exists()


def test_keys_of_nanogpt_are_accepted_with_a_note(tiny):
    assert "compile" in run("train", tiny, "--wandb-log", "False", compile=True, max_iters=1).err


@pytest.mark.parametrize(
    "config", sorted((ROOT / "configs").glob("[!e]*.yaml")), ids=lambda c: c.stem
)
def test_shipped_configs_are_valid(tiny, config):
    keys = {"dataset": "text.txt", "tokenizer": "byte", "init_from": "scratch"}
    assert row("info", config, **keys)["parameters"] > 100_000


def test_the_memory_estimate_is_what_a_step_takes(device):
    Path("shape.yaml").write_text(
        "{n_layer: 4, n_head: 4, n_embd: 128, vocab_size: 65, batch_size: 12, block_size: 64}"
    )
    measured = row("bench", "train", "char-cpu", device=device, rounds=1)["peak_gib"]
    estimate = row("info", "shape.yaml", device=device)["peak_gib"]
    assert estimate == pytest.approx(measured, rel=0.1, abs=0 if device == "cpu" else 0.05)


def test_the_memory_estimate_counts_the_buffers_of_offloading():
    Path("shape.yaml").write_text("{vocab_size: 65, batch_size: 1, block_size: 1, device: cpu}")
    facts = row("info", "shape.yaml", offload="nvme")
    buffers = facts["peak_gib"] * 2**30 - 8 * facts["parameters"]
    assert buffers == pytest.approx(8 * 20e6, rel=0.1)  # What docs/offload.md says.


def test_the_estimate_for_a_model_takes_only_the_keys_of_sampling(tiny):
    run("train", tiny, max_iters=1)
    short, long = (row("info", "out", block_size=n, n=1)["peak_gib"] for n in (2, 16))
    assert short < long
    for key in ("batch_size", "n_layer"):
        refused([key, "init_from"], "info", "out", **{key: 2})


def test_the_estimate_takes_keys_alone_and_a_type_of_weights(tiny):
    keys = {"dataset": "text.txt", "n_layer": 2, "n_head": 4, "n_embd": 256, "block_size": 16}
    assert row("info", batch_size=4, device="cpu", **keys) == row("info", tiny, **keys)
    run("train", tiny, max_iters=1, **keys)
    sizes = [row("info", "out", weights=name)["peak_gib"] for name in ("q4_0", "q8_0", "float32")]
    assert sizes == sorted(set(sizes))
    refused("weights", "info", tiny, weights="q8_0")


def test_a_run_without_evaluations_still_saves_its_model(tiny):
    run("train", tiny, eval_interval=0)
    assert json.loads(Path("out/last/trainer.json").read_text())["step"] == 20


def test_a_run_too_large_for_memory_says_what_would_fit(tiny):
    keys = {"batch_size": 65536, "block_size": 1024, "n_layer": 64, "n_embd": 512}
    refused(["needs more than 4", "memory", "batch_size: "], "train", tiny, **keys)
    assert not Path("out").exists()


def test_bench_reports_its_figures():
    assert {"tokens_per_s", "step_ms", "startup_s", "peak_gib", "profile"} <= set(
        row("bench", "train", "char-cpu", "--profile", rounds=1)
    )
    figures = row("bench", "infer", "char-cpu", rounds=1)
    for key in ("prefill_tokens_per_s", "decode_tokens_per_s", "decode_gb_per_s", "read_gb_per_s"):
        assert figures[key] > 0


def test_info_says_why_a_back_end_is_unavailable():
    assert DEVICES[0] == "cpu"
    for backend in rows("info"):
        assert backend["available"] != bool(backend["why_unavailable"]), json.dumps(backend)


def test_a_plugin_of_another_version_is_not_loaded():
    built = PROGRAM.parent / "libbackspool_mpi.so"
    if not built.exists():
        pytest.skip("this build has no MPI")
    other, count = re.subn(rb"(backspool-[\d.]+-)[0-9a-f]", rb"\1x", built.read_bytes())
    assert count > 0
    Path(built.name).write_bytes(other)
    found = {
        backend["backend"]: backend for backend in rows("info", env={"BACKSPOOL_PLUGINS": "."})
    }
    assert "another version" in found["mpi"]["why_unavailable"]
