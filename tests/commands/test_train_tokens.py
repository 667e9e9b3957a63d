"""LoRA learns to stop on a base that never learnt its template's tokens."""

import json
import random
import struct
from pathlib import Path

import pytest
from chats import turns, write_records
from program import HAS_MPI, metrics, mpirun, prose, refused, row, rows, run

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|endoftext|>{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)
END = 271
LORA = {"m": "base", "dataset": "chats.jsonl", "lora_rank": 4, "out_dir": "out", "device": "cpu"}


def make_base(tiny, kind, **keys):
    """Its end-of-turn token has rows of that kind."""
    shape = {"model": "llama", "tokenizer": "bpe", "vocab_size": END + 1, "block_size": 48}
    run("train", tiny, out_dir="first", max_iters=60, **shape, **keys)
    run("export", m="first", o="base")
    Path("base/chat_template.jinja").write_text(TEMPLATE)
    write_records("chats.jsonl", [{"messages": turns(prose(2, i), "a cat")} for i in range(60)])
    data = bytearray(Path("base/model.safetensors").read_bytes())
    size = struct.unpack_from("<Q", data)[0]
    generator = random.Random(0)
    for name, entry in json.loads(data[8 : 8 + size]).items():
        if "embed_tokens" in name or "lm_head" in name:
            first = 8 + size + entry["data_offsets"][0]
            other = struct.unpack_from("<32f", data, first)
            values = {
                "zero": [0] * 32,
                "copy": [x * generator.uniform(0.99, 1.01) for x in other],
                "learnt": [generator.gauss(0, 0.3) for _ in other],
            }[kind]
            struct.pack_into("<32f", data, first + END * 128, *values)
    Path("base/model.safetensors").write_bytes(data)


def trained_tokens(out_dir="out"):
    config = json.loads(Path(out_dir, "last/adapter_config.json").read_text())
    return config.get("trainable_token_indices")


def stops(model):
    drawn = rows("sample", "--instruct", m=model, p="the cat", k=12, num_samples=10, seed=1)
    return sum(sample["finish_reason"] == "stop" for sample in drawn)


@pytest.mark.parametrize(("kind", "is_tied"), [("zero", False), ("copy", True)])
def test_it_learns_to_stop(tiny, kind, is_tied, device):
    make_base(tiny, kind, tie_embeddings=is_tied)
    # A model this narrow needs more than the default rate.
    keys = LORA | {"learning_rate": 1e-2, "device": device}
    assert "has not learnt '<|endoftext|>'" in run("train", **keys).err
    assert trained_tokens() == ([END] if is_tied else {"embed_tokens": [END], "lm_head": [END]})
    assert stops("out") >= 8
    run("export", m="out", o="merged")
    assert row("eval", m="merged", data="chats.jsonl")["loss"] == pytest.approx(
        row("eval", m="out", data="chats.jsonl")["loss"], abs=1e-5
    )
    run("train", **keys | {"out_dir": "plain", "lora_train_tokens": "none"})
    assert trained_tokens("plain") is None
    assert metrics("plain", "val_loss")[0] == pytest.approx(metrics("out", "val_loss")[0])
    assert metrics("plain", "val_loss")[-1] > metrics("out", "val_loss")[-1] + 0.05
    run("train", **keys | {"m": "plain", "out_dir": "further", "max_iters": 1})
    assert trained_tokens("further") is None


def test_learnt_rows_are_left_alone_unless_they_are_named(tiny):
    make_base(tiny, "learnt")
    run("train", max_iters=1, **LORA)
    assert trained_tokens() is None
    run("train", max_iters=1, overwrite=True, lora_train_tokens="<|endoftext|>,7", **LORA)
    assert trained_tokens() == [7, END]
    for name in ("the cat sat", END + 1):
        refused("not one token", "train", overwrite=True, lora_train_tokens=name, **LORA)


@pytest.mark.parametrize(
    "layout", [None, "shard_optimizer", "tensor_parallel", "pipeline_parallel"]
)
@pytest.mark.costly
def test_it_resumes_and_takes_ranks(tiny, layout):
    if layout and not HAS_MPI:
        pytest.skip("there is no MPI here")
    make_base(tiny, "zero")
    keys = LORA | {"lora_train_tokens": "auto,97", "decay_lr": False, "eval_interval": 4}
    run("train", **keys | {"out_dir": "whole", "max_iters": 8})
    ranks = {"prefix": mpirun(2), layout: 1 if layout == "shard_optimizer" else 2} if layout else {}
    run("train", max_iters=4, recompute=True, **keys, **ranks)
    run("train", max_iters=8, resume=True, **keys)
    for name in ("loss", "grad_norm", "val_loss"):
        assert metrics("out", name) == pytest.approx(metrics("whole", name), rel=1e-4)
