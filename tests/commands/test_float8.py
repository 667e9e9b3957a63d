"""Training in FP8 follows training in bfloat16."""

import math

import pytest
from program import BACKENDS, HAS_MPI, attempt, metrics, mpirun, refused, run, stand_in_cards

WIDE = {"device": "cuda", "n_embd": 64, "block_size": 32, "learning_rate": 3e-3}


@pytest.fixture(params=["cuda", "reference"])
def card(request, tiny, monkeypatch):
    """A real card, or the CPU's reference of the kernels behind an imitation."""
    if request.param == "reference":
        for name, value in stand_in_cards("f").items():
            monkeypatch.setenv(name, value)
    elif not BACKENDS["cuda"]["devices"]:
        pytest.skip("there is no NVIDIA card here")
    if "Ada or Hopper" in attempt("train", tiny, dtype="float8", max_iters=0, **WIDE).err:
        pytest.skip("the card has no FP8")


def test_a_cpu_is_refused(tiny):
    refused(["float8", "bfloat16"], "train", tiny, dtype="float8")


@pytest.mark.costly
@pytest.mark.parametrize(
    "keys",
    [
        {"bias": True, "dropout": 0.1, "gradient_accumulation_steps": 2},
        {"model": "llama", "recompute": True, "offload": "host"},
        {"model": "qwen3", "init_style": "modern", "tie_embeddings": False, "optimizer": "muon"},
        {"model": "llama", "state_dtype": "bfloat16", "gradient_accumulation_steps": 2},
        {"init_from": "out", "lora_rank": 8, "lora_dropout": 0.1},
        {"init_from": "out", "tensor_parallel": 2, "pipeline_parallel": 2},
    ],
)
def test_losses_follow_bfloat16s_and_a_resume_may_change_it(tiny, card, keys):
    launcher = mpirun(4) if "tensor_parallel" in keys else ()
    if launcher and not HAS_MPI:
        pytest.skip("there is no MPI here")
    keys = WIDE | keys | {"warmup_iters": 2, "lr_decay_iters": 20, "prefix": launcher}
    run("train", tiny, out_dir="wide", **keys)
    run("train", tiny, out_dir="narrow", dtype="float8", max_iters=15, **keys)
    run("train", tiny, out_dir="narrow", resume=True, **keys)
    narrow, wide = metrics("narrow", "loss"), metrics("wide", "loss")
    assert narrow[:15] != wide[:15]
    assert narrow == pytest.approx(wide, rel=0.03)
    assert narrow[-1] < narrow[0]
    norms = metrics("narrow", "grad_norm")
    assert all(map(math.isfinite, norms))
    assert norms[0] == pytest.approx(metrics("wide", "grad_norm")[0], rel=0.05)


def test_shapes_that_do_not_suit(tiny, card):
    keys = WIDE | {"dtype": "float8", "overwrite": True}
    refused(["multiples of 16", "mlp.up"], "train", tiny, **keys | {"n_hidden": 72})
    refused("block_size", "train", tiny, **keys | {"block_size": 24})
