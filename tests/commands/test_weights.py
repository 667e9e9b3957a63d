"""--weights changes a model's type as it loads, for any model and any ranks."""

import struct
from pathlib import Path

import pytest
from program import HAS_MPI, MODELS, mpirun, refused, row, rows, run

WIDE = {"model": "llama", "n_embd": 128, "n_kv_head": 2, "n_hidden": 96, "bias": True}


def divergence(model, **keys):
    return row("eval", m=model, reference=model, data="text.txt", **keys)["kl_divergence"]


@pytest.mark.parametrize("shape", [WIDE, {"n_embd": 64}, {"n_embd": 40}])
def test_fewer_bits_lose_more(tiny, shape, device):
    run("train", tiny, **shape)
    types = ["float32", "float16", "bfloat16", "q8_0", "q4_0"]
    lost = [divergence("out", weights=name, device=device) for name in types]
    assert lost == sorted(set(lost))
    assert lost[0] < 1e-7
    assert lost[-2] < 1e-3
    assert lost[-1] < 0.02


def test_widths_that_do_not_suit_the_blocks_stay_in_16_bits():
    Path("ids.bin").write_bytes(struct.pack("<300H", *(i * i % 37 for i in range(300))))
    keys = {"m": MODELS / "llama", "data": "ids.bin", "device": "cpu"}
    assert row("eval", weights="q4_0", **keys) == row("eval", weights="bfloat16", **keys)


def test_an_adapter_applies_to_a_quantised_base(tiny, device):
    run("train", tiny, out_dir="base", **WIDE)
    Path("text.txt").write_text(Path("text.txt").read_text()[::-1])
    run("train", tiny, init_from="base", n_embd=128, lora_rank=4)
    keys = {"m": "out", "data": "text.txt", "weights": "q8_0", "device": device}
    assert row("eval", reference="out", **keys)["kl_divergence"] < 1e-3
    assert row("eval", reference="base", **keys)["kl_divergence"] > 0.05


def test_samples_do_not_depend_on_their_batch(tiny):
    run("train", tiny, **WIDE)
    keys = {"m": "out", "p": "the cat", "k": 8, "temperature": 0, "device": "cpu"}
    for weights in ("float16", "q4_0"):
        alone = row("sample", weights=weights, **keys)
        for one in rows("sample", weights=weights, num_samples=3, **keys):
            assert one["ids"] == alone["ids"]


@pytest.mark.skipif(not HAS_MPI, reason="there is no MPI here")
@pytest.mark.parametrize(("tensor", "pipeline"), [(2, 1), (2, 2), (4, 1)])
@pytest.mark.costly
def test_ranks_quantise_the_same_blocks(tiny, tensor, pipeline):
    run("train", tiny, **WIDE | {"n_hidden": 160})
    keys = {"weights": "q4_0", "device": "cpu"}
    layout = {"tensor_parallel": tensor, "pipeline_parallel": pipeline}
    shared = divergence("out", prefix=mpirun(tensor * pipeline), **keys, **layout)
    assert shared == pytest.approx(divergence("out", **keys), rel=0.01)


def test_bench_reads_fewer_bytes():
    keys = {"rounds": 1, "new_tokens": 2, "prompt_tokens": 8, "device": "cpu"}
    sizes = {}
    for weights in ("bfloat16", "q8_0", "q4_0"):
        found = row("bench", "infer", "char-cpu", weights=weights, **keys)
        sizes[weights] = found["decode_gb_per_s"] / found["decode_tokens_per_s"]
    assert sizes["q8_0"] / sizes["bfloat16"] == pytest.approx(8.5 / 16, abs=0.02)
    assert sizes["q4_0"] / sizes["bfloat16"] == pytest.approx(4.5 / 16, abs=0.02)


def test_training_in_bfloat16_follows_float32(tiny):
    run("train", tiny, out_dir="exact", **WIDE | {"learning_rate": 1e-3})
    run("train", tiny, dtype="bfloat16", **WIDE | {"learning_rate": 1e-3})
    assert row("eval", m="out")["loss"] == pytest.approx(row("eval", m="exact")["loss"], abs=5e-3)


def test_other_types_and_training_are_refused(tiny):
    refused(["q4_k", "q4_0"], "sample", m=MODELS / "gpt2", weights="q4_k")
    refused("weights", "train", tiny, weights="q8_0")
