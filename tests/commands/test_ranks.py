"""Several processes under a real mpirun give what one gives."""

import contextlib
import os
import signal
import struct
import subprocess
import time
from pathlib import Path

import pytest
from program import (
    HAS_MPI,
    MODELS,
    PROGRAM,
    metrics,
    mpirun,
    refused,
    row,
    rows,
    run,
    stand_in_cards,
    start,
    wait_for,
    weights,
)

pytestmark = pytest.mark.costly

if not HAS_MPI:
    pytest.skip(
        "no ranks were tested: install Open MPI (Debian's libopenmpi-dev, or conda-forge's openmpi)"
        " and build again",
        allow_module_level=True,
    )


def layout(tensor, pipeline):
    return {"tensor_parallel": tensor, "pipeline_parallel": pipeline}


@pytest.mark.parametrize(
    ("family", "ranks", "keys"),
    [
        ("gpt2", 2, layout(2, 1)),
        ("gpt2_low", 4, {}),
        ("llama3", 2, layout(1, 2)),
        ("llama_biased", 4, layout(4, 1)),
        ("qwen2", 4, layout(2, 2)),
        ("qwen3", 2, {}),
        ("granite4", 2, layout(1, 2)),
        ("gemma3", 4, layout(2, 2)),
        ("gemma4_small", 4, layout(2, 2)),
        ("gemma4_large", 2, layout(2, 1)),
    ],
)
def test_real_families_sample_and_score_the_same(family, ranks, keys, device):
    model = {"m": MODELS / family, "dtype": "float32", "device": device}
    greedy = model | {"p": "3 1 4 1 5", "k": 50, "temperature": 0, "num_samples": 2}
    expected = rows("sample", **greedy)
    for ours, one in zip(
        rows("sample", prefix=mpirun(ranks), **greedy, **keys), expected, strict=True
    ):
        assert ours["ids"] == one["ids"]
        assert ours["logprobs"] == pytest.approx(one["logprobs"], abs=2e-4)
    Path("ids.bin").write_bytes(struct.pack("<300H", *(i * i % 37 for i in range(300))))
    loss = row("eval", data="ids.bin", prefix=mpirun(ranks), **model, **keys)["loss"]
    assert loss == pytest.approx(row("eval", data="ids.bin", **model)["loss"], abs=1e-4)


@pytest.mark.parametrize("keys", [layout(3, 1), layout(1, 3)])
def test_uneven_splits_and_a_long_prompt(tiny, keys):
    run("train", tiny, n_layer=5, n_embd=40, n_head=5, block_size=256, batch_size=1, max_iters=5)
    Path("prompt.txt").write_text(Path("text.txt").read_text()[:200])
    drawn = {"m": "out", "f": "prompt.txt", "k": 20, "seed": 3, "device": "cpu"}
    result = run("sample", prefix=mpirun(3), **drawn, **keys)
    assert result.out == run("sample", **drawn).out
    assert result.err.count("Token generation") == 1


# Tied embeddings, clipping, dropout, and updates that the ranks cannot share evenly.
RUN = {"n_layer": 5, "batch_size": 2, "gradient_accumulation_steps": 5, "grad_clip": 0.5}
RUN |= {"dropout": 0.1, "learning_rate": 2e-3, "dtype": "float32"}
GPT2, LLAMA = {"bias": True}, {"model": "llama", "n_kv_head": 2}


def assert_same_losses(out_dir, one):
    for key in ("loss", "grad_norm", "val_loss"):
        assert metrics(out_dir, key) == pytest.approx(metrics(one, key), abs=1e-4), key


@pytest.mark.parametrize(
    ("ranks", "model", "keys"),
    [
        (2, GPT2, {}),
        (3, LLAMA, {"shard_optimizer": True}),
        (2, GPT2, layout(2, 1)),
        (3, GPT2 | {"tie_embeddings": False}, layout(3, 1)),
        (4, LLAMA, layout(4, 1)),
        (2, LLAMA | {"dropout": 0}, layout(1, 2)),
        (3, GPT2, layout(1, 3) | {"recompute": True}),
        (4, LLAMA, layout(1, 4)),
        (4, GPT2, layout(2, 2)),
        (4, GPT2, layout(2, 1) | {"shard_optimizer": True, "offload": "nvme"}),
        (8, LLAMA, layout(2, 2) | {"shard_optimizer": True, "offload": "host"}),
    ],
)
def test_every_layout_trains_the_same(tiny, ranks, model, keys):
    run("train", tiny, out_dir="one", **RUN | model)
    result = run("train", tiny, prefix=mpirun(ranks), **RUN | model | keys)
    assert max(metrics("one", "grad_norm")) > 0.5
    assert_same_losses("out", "one")
    assert result.out == Path("out/log.txt").read_text()
    ours, one = rows("eval", "-m", "out/last", "-m", "one/last", device="cpu")
    assert ours["loss"] == pytest.approx(one["loss"], abs=1e-4)


@pytest.mark.parametrize("keys", [{"shard_optimizer": True}, layout(2, 1), layout(1, 2)])
def test_two_ranks_on_each_device(tiny, device, keys):
    Path("tune.yaml").write_text(
        "{dataset: ids.bin, block_size: 16, max_iters: 20, log_interval: 1}"
    )
    Path("ids.bin").write_bytes(struct.pack("<900H", *(i * i % 37 for i in range(900))))
    common = {"init_from": MODELS / "qwen3", "device": device, "dtype": "float32", "eval_iters": 2}
    run("train", "tune.yaml", out_dir="one", **common)
    run("train", "tune.yaml", out_dir="two", prefix=mpirun(2), **common, **keys)
    assert_same_losses("two", "one")


# Enough weights for a bucket to be summed in the background, between the sums of a tensor split.
LARGE = {"n_embd": 640, "n_layer": 5, "block_size": 2, "gradient_accumulation_steps": 1}
LARGE |= {"max_iters": 2, "optimizer": "sgd", "checkpoint_interval": 0, "eval_interval": 0}


@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        (3, {"shard_optimizer": True}),
        (4, layout(2, 1) | {"optimizer": "muon"}),
        (4, layout(1, 2)),
        (4, layout(2, 1) | LARGE),
    ],
)
def test_nccl_trains_the_same_in_order_and_in_graphs(tiny, ranks, keys):
    keys = RUN | GPT2 | {"max_iters": 6, "eval_interval": 2} | keys
    run("train", tiny, out_dir="one", **keys | layout(1, 1))
    cards = {"env": stand_in_cards("nonnn"), "device": "auto"}
    assert "through NCCL" in run("train", tiny, prefix=mpirun(ranks), **keys | cards).err
    assert_same_losses("out", "one")
    assert Path("captured").exists()


def on_rank_1(command):
    return ["sh", "-c", f'[ $OMPI_COMM_WORLD_RANK = 1 ] && {command}; exec "$@"', "sh"]


@pytest.mark.parametrize(
    ("rank_1", "through", "has_graphs"),
    [
        ("true", "NCCL", True),
        ("export BACKSPOOL_GRAPHS=0", "NCCL", False),
        ("export BACKSPOOL_PLUGINS=no_nccl", "MPI, which is slower than NCCL", False),
    ],
)
def test_ranks_agree_on_nccl_and_on_graphs(rank_1, through, has_graphs):
    Path("no_nccl").mkdir()
    Path("no_nccl/libbackspool_nccl.so").touch()
    Path("no_nccl/libbackspool_cuda.so").symlink_to(
        PROGRAM.parent / "stand_ins/libbackspool_cuda.so"
    )
    keys = {"m": MODELS / "qwen2", "p": "3 1 4", "k": 20, "temperature": 0, "dtype": "float32"}
    prefix = [*mpirun(4), *on_rank_1(rank_1)]
    result = run("sample", prefix=prefix, env=stand_in_cards("nnnn"), **keys, **layout(2, 2))
    assert f"4 ranks, through {through}" in result.err
    assert result.out == run("sample", device="cpu", **keys).out
    assert Path("captured").exists() == has_graphs


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [("hung", "no answer in 3 s"), ("stuck", "no answer in 3 s"), ("broken", "a peer has gone")],
)
def test_a_lost_rank_ends_the_run_and_it_resumes(tiny, trouble, cause):
    keys = {"max_iters": 10**6, "checkpoint_interval": 3, "decay_lr": False, "dtype": "float32"}
    env = stand_in_cards("nn") | {"BACKSPOOL_RANK_TIMEOUT": "3"}
    device = "cpu" if trouble == "hung" else "cuda"
    launcher = start(
        "train", tiny, prefix=mpirun(2), env=env, stderr=subprocess.PIPE, device=device, **keys
    )
    wait_for(launcher, Path("out/log.txt"), "iter 8:")
    if trouble == "hung":
        last = int(subprocess.check_output(["pgrep", "--newest", "--parent", str(launcher.pid)]))
        os.kill(last, signal.SIGSTOP)
    else:
        Path(trouble).touch()  # The stand-ins look for it.
    said = launcher.communicate(timeout=120)[1].decode()
    assert launcher.returncode == 1
    assert "has lost the others" in said
    assert cause in said
    keys["max_iters"] = len(metrics("out", "iter")) + 2
    run("train", tiny, "--resume", **keys)
    assert metrics("out", "iter")[-1] >= keys["max_iters"] - 1


def test_a_bad_time_limit_is_refused(tiny):
    env = {"BACKSPOOL_RANK_TIMEOUT": "10m"}
    refused("BACKSPOOL_RANK_TIMEOUT", "train", tiny, prefix=mpirun(2), env=env)


def test_a_task_that_mpi_leaves_alone_is_refused(tiny):
    as_a_task = ["sh", "-c", 'SLURM_TASK_PID=$$ SLURM_STEP_NUM_TASKS=2 exec "$@"', "sh"]
    env = {"OMPI_MCA_ess_singleton_isolated": "1", "OMPI_MCA_btl": "self", "OMPI_MCA_pml": "ob1"}
    refused(["2 ranks were started", "--mpi=pmix"], "train", tiny, prefix=as_a_task, env=env)
    assert not Path("out").exists()


@pytest.mark.parametrize("more", [{}, {"SLURM_PTY_PORT": "1", "PMIX_RANK": "0"}])
def test_a_command_inside_a_task_is_no_rank(tiny, more):
    env = {"SLURM_TASK_PID": str(os.getpid()), "SLURM_STEP_NUM_TASKS": "2"} | more
    assert "ranks" not in run("train", tiny, max_iters=1, env=env).err


def test_top_k_is_chosen_over_all_ranks(tiny):
    keys = RUN | LLAMA | {"grad_keep_fraction": 0.2, "max_iters": 3, "optimizer": "sgd"}
    run("train", tiny, out_dir="one", **keys)
    run("train", tiny, prefix=mpirun(4), **keys, **layout(2, 2))
    assert_same_losses("out", "one")


@pytest.mark.parametrize("model", [GPT2, LLAMA])
def test_a_checkpoint_resumes_under_any_layout(tiny, model):
    keys = RUN | model | {"decay_lr": False, "eval_interval": 4}
    run("train", tiny, out_dir="one", **keys | {"max_iters": 16})
    turns = [(3, {"shard_optimizer": True}), (4, layout(4, 1)), (1, {}), (4, layout(2, 2))]
    for turn, (ranks, split) in enumerate(turns, 1):
        run("train", tiny, prefix=mpirun(ranks), resume="auto", max_iters=4 * turn, **keys, **split)
    assert_same_losses("out", "one")


def test_a_signal_to_one_rank_saves_and_stops_them_all(tiny):
    keys = {"max_iters": 10**6, "checkpoint_interval": 10**6, "decay_lr": False}
    launcher = start("train", tiny, prefix=mpirun(2), **keys)
    wait_for(launcher, Path("out/log.txt"), "iter 5:")
    subprocess.run(
        ["pkill", "--signal", signal.SIGTERM.name, "-n", "-P", str(launcher.pid)], check=True
    )
    assert launcher.wait(60) == 128 + signal.SIGTERM
    keys["max_iters"] = len(metrics("out", "iter")) + 2
    run("train", tiny, "--resume", prefix=mpirun(2), **keys)
    run("train", tiny, out_dir="whole", prefix=mpirun(2), **keys)
    assert weights("out") == weights("whole")


def test_no_rank_exits_before_the_first_has_saved(tiny):
    keys = {"max_iters": 10**6, "checkpoint_interval": 10**6, "eval_interval": 0, "n_embd": 256}
    launcher = start("train", tiny, prefix=mpirun(2), **keys)
    wait_for(launcher, Path("out/log.txt"), "iter 0:")
    first = int(subprocess.check_output(["pgrep", "--oldest", "--parent", str(launcher.pid)]))
    os.kill(first, signal.SIGTERM)
    written = Path("out/last.being-written/trainer.json")
    while not written.exists() and launcher.poll() is None:
        pass
    os.kill(first, signal.SIGSTOP)  # As if its disk were slow.
    time.sleep(1)
    with contextlib.suppress(ProcessLookupError):
        os.kill(first, signal.SIGCONT)
    assert launcher.wait(60) == 128 + signal.SIGTERM
    assert Path("out/last/backspool.json").exists()


@pytest.mark.parametrize("keys", [layout(2, 1), layout(1, 2)])
def test_a_piped_prompt_reaches_every_rank(tiny, keys):
    run("train", tiny)
    command = ["sample", "-m", "out", "-f", "-", "-k", 9, "--temperature=0", "--device=cpu"]
    prompt = "the café".encode()
    ours = row(*command, input=prompt, prefix=mpirun(2), **keys)
    assert ours["ids"] == row(*command, input=prompt)["ids"]
    refused("every rank", "eval", "-m", "out", data="/dev/stdin", input=prompt, prefix=mpirun(2))


@pytest.mark.parametrize(
    ("keys", "word"),
    [
        (layout(2, 1), "3 ranks"),
        (layout(1, 3), "2 layers"),
        (layout(3, 1) | LLAMA, "key heads"),
        ({"batch_size": 2}, "batch_size"),
        ({"dataset": "missing.txt"}, "missing.txt"),
    ],
)
def test_bad_input_gets_one_message(tiny, keys, word):
    refused(word, "train", tiny, prefix=mpirun(3), **keys)
    assert not Path("out").exists()


def test_the_failure_of_one_rank_ends_them_all(tiny):
    only_rank_1 = on_rank_1('set -- "$@" --dataset=lost.txt')
    refused("lost.txt", "train", tiny, prefix=[*mpirun(3), *only_rank_1])


def test_info_shows_each_rank():
    Path("big.yaml").write_text(
        "{model: llama, n_layer: 8, n_embd: 2048, n_head: 16, vocab_size: 999,"
        " batch_size: 1, block_size: 8}"
    )
    whole = row("info", "big.yaml", device="cpu")["peak_gib"]
    each = row("info", "big.yaml", device="cpu", **layout(2, 2))["rank_gib"]
    assert each == pytest.approx([whole / 4] * 4, rel=0.05)
