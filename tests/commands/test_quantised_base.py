"""QLoRA: a LoRA run whose frozen base is held in blocks."""

import csv
import json
import os
from pathlib import Path

import pytest
from program import HAS_MPI, attempt, metrics, mpirun, refused, row, run

LORA = {"init_from": "base", "lora_rank": 4, "warmup_iters": 0, "lr_decay_iters": 6, "max_iters": 6}
QLORA = LORA | {"weights": "q4_0"}


@pytest.fixture
def base(tiny):
    tiny.write_text(tiny.read_text().replace("n_embd: 32", "n_embd: 64"))  # Blocks for two ranks.
    run("train", tiny, out_dir="base", model="llama", n_hidden=64)


def adapter(out_dir):
    return Path(out_dir, "last/adapter_model.safetensors").read_bytes()


def test_later_commands_take_the_blocks_that_it_was_trained_on(tiny, base):
    run("train", tiny, out_dir="whole", **QLORA)
    run("train", tiny, out_dir="floats", **LORA)
    assert adapter("floats") != adapter("whole")
    run("train", tiny, **QLORA | {"max_iters": 3, "recompute": True, "sample_interval": 3})
    run("train", tiny, resume=True, offload="host", **LORA)
    assert adapter("out") == adapter("whole")

    for command, keys in [("eval", {}), ("sample", {"seed": 1, "k": 4})]:
        key = "loss" if command == "eval" else "logprobs"
        usual = row(command, m="out", **keys)[key]
        assert usual == row(command, m="out", weights="q4_0", **keys)[key]
        assert usual != row(command, m="out", weights="float32", **keys)[key]
    assert "q4_0" in run("info", "out").out
    run("train", tiny, init_from="out", out_dir="further", max_iters=1)
    assert "weights: q4_0" in Path("further/config.yaml").read_text()
    run("train", tiny, init_from="out", out_dir="wider", max_iters=1, weights="float32")
    assert "weights: float32" in Path("wider/config.yaml").read_text()


@pytest.mark.skipif(not HAS_MPI, reason="there is no MPI here")
def test_ranks_give_the_same_run(tiny, base):
    run("train", tiny, out_dir="one", **QLORA)
    run("train", tiny, prefix=mpirun(4), tensor_parallel=2, pipeline_parallel=2, **QLORA)
    for key in ("loss", "grad_norm"):
        assert metrics("out", key) == pytest.approx(metrics("one", key), abs=1e-4), key


def test_a_sweep_compares_the_types(tiny, base):
    Path("grid.yaml").write_text("base: tiny.yaml\nsweep: {weights: [auto, q4_0]}\n")
    run("sweep", "grid.yaml", out_dir="out", **LORA)
    with Path("out/results.csv").open() as file:
        losses = {one["weights"]: one["best_val_loss"] for one in csv.DictReader(file)}
    assert losses["auto"] != losses["q4_0"]


def test_mistakes(tiny, base):
    refused(["weights", "lora_rank"], "train", tiny, init_from="base", weights="q4_0")
    refused(["float8", "q4_0"], "train", tiny, dtype="float8", **QLORA)


def test_the_plan_counts_the_blocks_and_offers_them():
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    config = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 8192}
    config |= {"vocab_size": 64, "num_attention_heads": 64, "max_position_embeddings": 8}
    config |= {"num_hidden_layers": memory // (7 * 8192**2) + 1, "dtype": "bfloat16"}
    Path("large").mkdir()
    Path("large/config.json").write_text(json.dumps(config))
    keys = {"device": "cpu", "block_size": 8, "batch_size": 1, "recompute": False, "lora_rank": 1}
    assert "weights: q4_0" in attempt("bench", "train", "large", **keys).err
    for weights, bits in [("auto", 16), ("q8_0", 8.5), ("q4_0", 4.5)]:
        found = row("info", init_from="large", weights=weights, **keys)
        assert found["peak_gib"] * 2**33 / found["parameters"] == pytest.approx(bits, rel=0.05)
