"""A LoRA run is a run like any other: it resumes, recomputes, offloads and takes ranks."""

import json
import os
import shutil
from pathlib import Path

import pytest
from program import HAS_MPI, attempt, metrics, mpirun, refused, row, run

LORA = {"init_from": "base", "lora_rank": 4, "lora_dropout": 0.2}
LORA |= {"warmup_iters": 0, "lr_decay_iters": 8, "max_iters": 8}


@pytest.fixture(autouse=True)
def base(tiny):
    run("train", tiny, out_dir="base", model="llama", n_kv_head=2, bias=True)


def adapters(out_dir):
    return Path(out_dir, "last/adapter_model.safetensors").read_bytes()


def test_it_resumes_exactly_however_it_is_computed(tiny):
    run("train", tiny, out_dir="whole", **LORA)
    run("train", tiny, **LORA | {"max_iters": 3, "recompute": True, "sample_interval": 3})
    run("train", tiny, resume=True, offload="host", **LORA)
    assert adapters("out") == adapters("whole")
    run("train", tiny, out_dir="undropped", **LORA | {"lora_dropout": 0})
    assert metrics("undropped", "loss")[0] == metrics("out", "loss")[0]
    assert adapters("undropped") != adapters("out")


@pytest.mark.skipif(not HAS_MPI, reason="there is no MPI here")
@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        (2, {"shard_optimizer": True}),
        (4, {"tensor_parallel": 4}),
        (4, {"tensor_parallel": 2, "pipeline_parallel": 2, "recompute": True}),
    ],
)
@pytest.mark.costly
def test_any_ranks_give_the_same_run(tiny, ranks, keys):
    run("train", tiny, out_dir="one", **LORA)
    run("train", tiny, prefix=mpirun(ranks), **LORA | keys | {"max_iters": 5})
    run("train", tiny, resume=True, **LORA)
    for key in ("loss", "grad_norm"):
        assert metrics("out", key) == pytest.approx(metrics("one", key), abs=1e-4), key
    assert row("eval", m="out", prefix=mpirun(ranks))["loss"] == pytest.approx(
        row("eval", m="one")["loss"], abs=1e-4
    )


def test_a_base_that_moves_or_changes(tiny):
    run("train", tiny, **LORA | {"max_iters": 4})
    loss = row("eval", m="out")["loss"]
    shutil.move("base", "moved")
    refused(["--base", "base/best"], "eval", m="out")
    assert row("eval", m="out", base="moved")["loss"] == loss
    run("train", tiny, out_dir="base", model="llama", n_kv_head=2, bias=True, seed=5)
    refused(["has changed", "--base"], "eval", m="out")
    assert "trained on other weights" in run("eval", m="out", base="base").err
    assert "other weights" not in run("eval", m="out", base="moved").err
    refused("has changed", "train", tiny, resume=True, **LORA)
    run("train", tiny, resume=True, base="moved", **LORA)
    assert row("eval", m="out/last")["loss"] == row("eval", m="out/last", base="moved")["loss"]
    refused("no base", "eval", m="moved", base="base")
    refused("inside out_dir", "train", tiny, init_from="out/last", out_dir="moved", overwrite=True)


def test_export(tiny):
    run("train", tiny, block_size=24, **LORA)
    run("export", m="out", o="half", weights="bfloat16")
    run("export", m="out", o="full/")
    losses = [row("eval", m=name, data="text.txt")["loss"] for name in ("out", "full", "half")]
    assert losses[1] == pytest.approx(losses[0], abs=1e-5)
    assert losses[2] == pytest.approx(losses[0], rel=0.01)
    sizes = [Path(name, "model.safetensors").stat().st_size for name in ("half", "full")]
    assert sizes[0] < 0.6 * sizes[1]
    assert json.loads(Path("full/config.json").read_text())["max_position_embeddings"] == 24
    refused("already exists", "export", m="out", o="base")


def test_mistakes(tiny):
    refused("init_from", "train", tiny, lora_rank=4)
    refused(["qproj", "q_proj"], "train", tiny, lora_targets="qproj", **LORA)
    run("train", tiny, lora_targets="v_proj,q_proj", **LORA)
    further = {"init_from": "out", "out_dir": "further", "max_iters": 1}
    refused("lora_rank is 8", "train", tiny, lora_rank=8, **further)
    run("train", tiny, lora_targets="v_proj,q_proj", **further)
    assert len(adapters("further")) == len(adapters("out"))


def test_lora_is_suggested_when_a_model_is_too_large():
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    config = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 4096}
    config |= {"vocab_size": 64, "num_attention_heads": 32, "max_position_embeddings": 8}
    # Training them all takes 16 bytes a weight, and holding them frozen takes 2.
    config |= {"num_hidden_layers": memory // 14 // (7 * 4096**2) + 1, "dtype": "bfloat16"}
    Path("large").mkdir()
    Path("large/config.json").write_text(json.dumps(config))
    assert "lora_rank: 16" in attempt("bench", "train", "large", device="cpu", block_size=8).err
