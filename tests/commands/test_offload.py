import os
import platform
import resource
from pathlib import Path

import pytest
from program import BACKENDS, metrics, refused, row, rows, run, start, wait_for, weights

pytestmark = pytest.mark.costly

HAS_EMULATOR = BACKENDS["xrt"]["why_unavailable"] in ("", "XRT finds no FPGA card")
needs_xrt = pytest.mark.skipif(not HAS_EMULATOR, reason="this build has no XRT")
TARGETS = ["host", "nvme", pytest.param("fpga", marks=needs_xrt)]
WHERE = {"xclbin": "emulated", "offload_dirs": "drive0,drive1"}
# Two chunks of matrices, with a ragged end; clipping and accumulation are on.
RUN = WHERE | {"n_embd": 216, "bias": True, "block_size": 8, "batch_size": 2, "max_iters": 50}
RUN |= {
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-3,
    "grad_clip": 0.5,
    "eval_interval": 50,
}


def checkpoint(out_dir):
    return {file.name: file.read_bytes() for file in Path(out_dir).glob("last/*.safetensors")}


@pytest.mark.parametrize("keep", [1, 0.05])
@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "adagrad"])
def test_every_target_gives_the_same_bits(tiny, optimizer, keep):
    keys = RUN | {"optimizer": optimizer, "grad_keep_fraction": keep}
    run("train", tiny, **keys)
    assert max(metrics("out", "grad_norm")) > 0.5
    for target in ["host", "nvme", "fpga"][: 2 + HAS_EMULATOR]:
        run("train", tiny, offload=target, out_dir=target, **keys)
        assert checkpoint(target) == checkpoint("out"), target
    assert not list(Path("drive0").iterdir())


@pytest.mark.parametrize("target", TARGETS)
def test_bfloat16_weights_follow_the_plain_run(tiny, target, device):
    keys = RUN | {"dtype": "bfloat16", "device": device, "max_iters": 20, "recompute": True}
    run("train", tiny, **keys)
    run("train", tiny, offload=target, out_dir=target, **keys)
    assert metrics(target, "loss") == pytest.approx(metrics("out", "loss"), rel=0.005)
    assert device != "cpu" or checkpoint(target) == checkpoint("out")


@pytest.mark.parametrize("block_size", [8, 512])  # Long ones leave memory for early records.
@pytest.mark.parametrize("keys", [{}, {"optimizer": "sgd", "grad_keep_fraction": 0.1}])
def test_a_gpu_that_helps_the_host_gives_the_same_bits(tiny, device, keys, block_size):
    if device == "cpu":
        pytest.skip("only a GPU helps")
    # One thread cannot keep up with 25 chunks.
    keys = keys | {"device": device, "dtype": "float32", "n_embd": 1024, "threads": 1}
    keys |= {"block_size": block_size}
    assert (
        row("bench", "train", "char-cpu", offload="host", rounds=1, **keys)["update_share_on_gpu"]
        > 0
    )
    keys = RUN | keys | {"max_iters": 6}
    run("train", tiny, **keys)
    run("train", tiny, offload="host", out_dir="host", **keys)
    assert checkpoint("host") == checkpoint("out")


@pytest.mark.parametrize("keep", [1, 0.1])
def test_a_run_resumes_under_any_other_target(tiny, keep):
    keys = RUN | {"grad_keep_fraction": keep, "decay_lr": False}
    targets = ["nvme", "none", "host", "fpga", "nvme"] if HAS_EMULATOR else ["nvme", "none", "host"]
    for step, target in enumerate(targets, 1):
        run("train", tiny, resume="auto", offload=target, **keys | {"max_iters": step})
    run("train", tiny, out_dir="whole", **keys | {"max_iters": len(targets)})
    assert checkpoint("out") == checkpoint("whole")


def floats_of(content):
    return memoryview(content[8 + int.from_bytes(content[:8], "little") :]).cast("f").tolist()


def test_top_k_keeps_the_largest_and_carries_the_rest(tiny, device):
    """After one step of SGD, the momentum is the gradient that was handed on."""
    keys = {"optimizer": "sgd", "weight_decay": 0, "max_iters": 1, "model": "llama"}
    keys |= {"device": device, "dtype": "float32"}
    run("train", tiny, out_dir="dense", **keys)
    run("train", tiny, grad_keep_fraction=0.1, **keys)
    dense = floats_of(checkpoint("dense")["optimizer_momentum_buffer.safetensors"])
    sent = floats_of(checkpoint("out")["optimizer_momentum_buffer.safetensors"])
    unsent = floats_of(checkpoint("out")["optimizer_error_feedback.safetensors"])
    least = sorted(map(abs, dense))[-((len(dense) + 9) // 10)]
    assert sent == [g if abs(g) >= least else 0 for g in dense]
    assert unsent == [0 if abs(g) >= least else g for g in dense]


@pytest.mark.parametrize(
    ("target", "dtype", "keep", "on_card"),
    [
        ("nvme", "float32", 1, 0),
        *(
            pytest.param("fpga", *case, marks=needs_xrt)
            for case in [
                ("float32", 1, 8),
                ("bfloat16", 1, 6),
                ("float32", 0.01, 4.08),
                ("bfloat16", 0.01, 2.08),
            ]
        ),
    ],
)
def test_bytes_for_each_weight_and_step(tiny, target, dtype, keep, on_card):
    keys = WHERE | {"offload": target, "dtype": dtype, "grad_keep_fraction": keep, "device": "cpu"}
    figures = row("bench", "train", "char-cpu", rounds=1, batch_size=1, **keys)
    assert figures["disk_bytes_per_weight"] == pytest.approx(24, abs=0.05)
    assert figures["card_bytes_per_weight"] == pytest.approx(on_card, abs=0.005)
    if target == "fpga":  # The cards' own counts agree.
        run(
            "train",
            tiny,
            env={"BACKSPOOL_EMULATOR_BYTES": "synced"},
            **RUN | keys | {"max_iters": 4},
        )
        synced = sum(map(int, Path("synced").read_text().split()))
        assert synced / 4 / row("info", "out")["parameters"] == pytest.approx(on_card, rel=0.015)


@needs_xrt
def test_check_fpga():
    checks = rows("check-fpga", "emulated")
    assert [(kernel["differences"], kernel["flushed"]) for kernel in checks] == [(0, 0)] * 6


@needs_xrt
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulated card cannot flush here")
def test_check_fpga_allows_for_flushed_subnormals():
    checks = rows("check-fpga", "emulated", env={"BACKSPOOL_EMULATOR_FLUSHES": "1"})
    assert [kernel["differences"] for kernel in checks] == [0] * 6
    assert checks[0]["flushed"] > 0


def test_a_binary_with_the_kernels_own_name_comes_first(tiny):
    Path("bins").mkdir()
    Path("bins/sgd.xclbin").touch()
    for optimizer, binary in [("sgd", "sgd.xclbin"), ("adagrad", "adam.xclbin")]:
        keys = {"offload": "fpga", "optimizer": optimizer, "env": {"HOME": str(Path.cwd())}}
        refused(f"bins/{binary}", "train", tiny, **keys)


def test_fpga_never_falls_back(tiny):
    if not BACKENDS["xrt"]["available"]:
        refused(["XRT"], "train", tiny, offload="fpga")
        assert not Path("out").exists()


@needs_xrt
def test_a_kernel_error_leaves_the_last_checkpoint(tiny):
    keys = RUN | {"offload": "fpga", "checkpoint_interval": 1, "decay_lr": False}
    faults = {"BACKSPOOL_EMULATOR_CARDS": "1", "BACKSPOOL_EMULATOR_FAIL_RUN": "8"}
    refused(["kernel adam", "card 0"], "train", tiny, status=1, env=faults, **keys)
    run("train", tiny, out_dir="whole", **keys | {"max_iters": 2})
    assert checkpoint("out") == checkpoint("whole")


def test_a_disk_without_room_is_refused(tiny):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    refused("offload_dirs", "train", tiny, offload="nvme", preexec_fn=limit_files, **RUN)


def test_a_short_read_leaves_the_last_checkpoint(tiny):
    keys = RUN | {"offload": "nvme", "max_iters": 10**6, "checkpoint_interval": 3}
    process = start("train", tiny, **keys)
    wait_for(process, Path("out/log.txt"), "iter 4:")
    links = [link for link in Path(f"/proc/{process.pid}/fd").iterdir() if link.exists()]
    state = os.open(next(link for link in links if ".state" in str(link.resolve())), os.O_RDWR)
    while process.poll() is None:  # A write that is under way makes the file long again.
        os.truncate(state, 0)
    os.close(state)
    assert process.returncode == 1
    assert len(weights("out")) > 4_000_000
    run("train", tiny, "--resume", **keys | {"max_iters": len(metrics("out", "iter")) + 1})
