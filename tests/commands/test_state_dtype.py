"""`state_dtype: bfloat16` learns what float32 does, in 8 bytes a weight, wherever it runs."""

import json
import math
from pathlib import Path

import pytest
from program import HAS_MPI, MODELS, metrics, mpirun, refused, row, run, stand_in_cards

NARROW = {"state_dtype": "bfloat16"}
# An odd width leaves tensors that end within a float32 word.
RUN = NARROW | {"bias": True, "n_embd": 27, "n_head": 3, "gradient_accumulation_steps": 3}
RUN |= {"max_iters": 6, "decay_lr": False, "learning_rate": 2e-3, "dropout": 0.1}
needs_mpi = pytest.mark.skipif(not HAS_MPI, reason="there is no MPI here")


def checkpoint(out_dir):
    return {file.name: file.read_bytes() for file in Path(out_dir).glob("last/*.safetensors")}


def header_of(content):
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return {name: entry for name, entry in header.items() if name != "__metadata__"}


@pytest.mark.parametrize(
    "keys",
    [
        {"bias": True, "gradient_accumulation_steps": 2},
        {"model": "llama", "tie_embeddings": False, "optimizer": "sgd", "dtype": "bfloat16"},
        {"model": "qwen3", "optimizer": "muon", "recompute": True},
    ],
)
def test_losses_follow_float32s(tiny, device, keys):
    keys = keys | {"device": device, "learning_rate": 3e-3}
    run("train", tiny, out_dir="wide", **keys)
    run("train", tiny, **keys | NARROW)
    assert metrics("out", "loss") != metrics("wide", "loss")
    assert metrics("out", "loss") == pytest.approx(metrics("wide", "loss"), abs=0.01)
    assert metrics("out", "grad_norm")[0] == pytest.approx(
        metrics("wide", "grad_norm")[0], rel=0.01
    )


def test_updates_too_small_for_bfloat16_still_add_up(tiny, device):
    """The weights are near 1, where neighbours are 100 steps apart or more."""
    keys = {"model": "llama", "init_style": "modern", "device": device, "weight_decay": 0}
    run("train", tiny, out_dir="start", **keys | NARROW)
    keys |= {"init_from": "start/last", "optimizer": "adamw", "learning_rate": 0, "decay_lr": False}
    keys |= {"embedding_lr": 3e-5, "max_iters": 150, "eval_interval": 150}
    Path("other.txt").write_text("the cat " * 500)
    gains = []
    for state in ("float32", "bfloat16"):
        run("train", tiny, out_dir=state, state_dtype=state, dataset="other.txt", **keys)
        before, after = metrics(state, "val_loss")
        gains.append(before - after)
    assert gains[0] > 0.005
    assert gains[1] == pytest.approx(gains[0], rel=0.15)


def test_a_long_accumulation_loses_nothing(tiny, device):
    keys = {"device": device, "max_iters": 1, "block_size": 4, "eval_interval": 0, "n_layer": 1}
    run("train", tiny, out_dir="wide", batch_size=1024, **keys)
    run("train", tiny, batch_size=1, gradient_accumulation_steps=1024, **keys | NARROW)
    assert metrics("out", "grad_norm") == pytest.approx(metrics("wide", "grad_norm"), rel=0.01)


def test_a_weight_takes_8_bytes():
    shape = {"model": "llama", "n_embd": 2048, "n_head": 16, "vocab_size": 256, "block_size": 1}
    figures = row("info", batch_size=1, device="cpu", n_layer=24, **shape | NARROW)
    assert figures["peak_gib"] * 2**30 / figures["parameters"] == pytest.approx(8, abs=0.15)


def test_checkpoints_hold_matrices_in_16_bits_and_vectors_in_32(tiny):
    run("train", tiny, **RUN)
    assert len(checkpoint("out")) == 3
    for content in checkpoint("out").values():
        for entry in header_of(content).values():
            assert entry["dtype"] == ("BF16" if len(entry["shape"]) == 2 else "F32")
            assert entry["data_offsets"][0] % (2 if entry["dtype"] == "BF16" else 4) == 0
    assert math.isfinite(row("eval", m="out/last", device="cpu")["loss"])


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "muon"])
def test_a_resume_is_exact_under_any_offload(tiny, optimizer):
    keys = RUN | {"optimizer": optimizer}
    targets = ["none"] * 3 if optimizer == "muon" else ["nvme", "none", "host", "nvme"]
    for step, target in enumerate(targets, 1):
        changes = {"max_iters": 2 * step, "offload": target, "threads": 1 + step % 2}
        run("train", tiny, resume="auto", **keys | changes)
    run("train", tiny, out_dir="whole", **keys | {"max_iters": 2 * len(targets)})
    assert checkpoint("out") == checkpoint("whole")


def test_offloading_a_matrix_of_several_chunks_gives_the_same_bits(tiny, device):
    keys = NARROW | {"n_embd": 520, "n_layer": 1, "max_iters": 3, "eval_interval": 0}
    keys |= {"device": device, "dtype": "float32", "threads": 1}  # So a GPU has to help.
    for target in ("none", "host", "nvme"):
        run("train", tiny, offload=target, out_dir=target, **keys)
        assert checkpoint(target) == checkpoint("none"), target


def test_a_drive_moves_only_the_moments():
    keys = NARROW | {"offload": "nvme", "offload_dirs": "drive", "device": "cpu"}
    figures = row("bench", "train", "char-cpu", rounds=1, batch_size=1, **keys)
    assert figures["disk_bytes_per_weight"] == pytest.approx(8, abs=0.1)


def test_the_type_may_change_on_resume(tiny):
    run("train", tiny, out_dir="whole", decay_lr=False, learning_rate=3e-3)
    for steps, keys in [(5, {}), (10, NARROW), (15, {}), (20, {"state_dtype": "float32"})]:
        run(
            "train",
            tiny,
            resume="auto",
            decay_lr=False,
            learning_rate=3e-3,
            max_iters=steps,
            **keys,
        )
        types = {e["dtype"] for e in header_of(checkpoint("out")["model.safetensors"]).values()}
        assert ("BF16" in types) == (steps in (10, 15))
    assert metrics("out", "loss") == pytest.approx(metrics("whole", "loss"), abs=0.01)


def test_graphs_draw_new_noise_at_each_update(tiny):
    keys = RUN | {"optimizer": "muon", "dtype": "float32"}
    run("train", tiny, out_dir="cpu", **keys)
    run("train", tiny, env=stand_in_cards("n"), device="cuda", **keys)
    assert checkpoint("out") == checkpoint("cpu")


@needs_mpi
@pytest.mark.costly
@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        (2, {"pipeline_parallel": 2}),  # The tied matrix is on both.
        (2, {"tensor_parallel": 2, "n_kv_head": 1, "optimizer": "muon"}),  # And here the key head.
        (4, {"tensor_parallel": 2, "shard_optimizer": True, "offload": "host"}),
    ],
)
def test_ranks_keep_their_copies_equal(tiny, ranks, keys):
    """Only one copy is saved, so a resume would be exact only if they were."""
    keys = RUN | {"model": "llama", "n_embd": 32, "n_head": 4} | keys
    run("train", tiny, out_dir="one", **keys | {"tensor_parallel": 1, "pipeline_parallel": 1})
    run("train", tiny, out_dir="whole", prefix=mpirun(ranks), **keys)
    assert metrics("whole", "loss") == pytest.approx(metrics("one", "loss"), abs=0.005)
    for steps in (3, 6):
        run("train", tiny, resume="auto", prefix=mpirun(ranks), **keys | {"max_iters": steps})
    assert checkpoint("out") == checkpoint("whole")


@needs_mpi
@pytest.mark.costly
def test_sharding_changes_no_bit(tiny):
    run("train", tiny, out_dir="plain", prefix=mpirun(3), **RUN)
    run("train", tiny, prefix=mpirun(3), shard_optimizer=True, **RUN)
    assert checkpoint("out") == checkpoint("plain")


def test_adapters_stay_float32():
    Path("ids.bin").write_bytes(bytes(i * i % 37 * (1 - i % 2) for i in range(900)))
    keys = {"init_from": MODELS / "qwen3", "dataset": "ids.bin", "lora_rank": 2, "block_size": 8}
    Path("tune.yaml").write_text("{max_iters: 2, eval_interval: 0, device: cpu}")
    run("train", "tune.yaml", out_dir="wide", **keys)
    assert "state_dtype" in run("train", "tune.yaml", out_dir="out", **keys | NARROW).err
    assert checkpoint("out") == checkpoint("wide")


@pytest.mark.parametrize("keys", [{"offload": "fpga"}, {"grad_keep_fraction": 0.1}])
def test_what_needs_float32_is_refused(tiny, keys):
    refused(["state_dtype", *keys], "train", tiny, **keys | NARROW)
    assert not Path("out").exists()
