"""A run's length, schedule and rates, and what it keeps on its way."""

import math
import re
from pathlib import Path

import pytest
from program import HAS_MPI, metrics, mpirun, prose, refused, row, run, weights

MUON = {"optimizer": "muon", "model": "qwen3", "n_kv_head": 2, "embedding_lr": 0.03}


def recorded(key, out_dir="out"):
    return re.search(rf"^{key}: (.*)$", Path(out_dir, "config.yaml").read_text(), re.M)[1]


def test_no_config_file_is_needed():
    Path("text.txt").write_text(prose(500))
    run("train", dataset="text.txt", n_layer=1, n_embd=24, block_size=8, max_iters=2, eval_iters=1)
    assert Path("out/run/last/model.safetensors").exists()
    refused("dataset is not set", "train")


def test_other_lengths_become_max_iters(tiny):
    tokens = int(len(Path("text.txt").read_text()) * 0.9)
    for key, value, updates in [("max_tokens", 700, 10), ("epochs", 0.25, math.ceil(tokens / 256))]:
        run("train", tiny, overwrite=True, **{key: value})
        assert (recorded("max_iters"), len(metrics("out", "loss"))) == (str(updates), updates)
        run("train", tiny, out_dir="same", overwrite=True, max_iters=updates)
        assert weights("out") == weights("same")
    refused("one update has 64 tokens", "train", tiny, overwrite=True, max_tokens=63)


def test_a_timed_run_is_repeated_and_resumed_by_its_record(tiny):
    run("train", tiny, max_minutes=0.01)
    updates = int(recorded("max_iters"))
    assert len(metrics("out", "loss")) == updates
    run("train", "out/config.yaml", out_dir="again")
    assert weights("again") == weights("out")
    run("train", tiny, max_minutes=0.01, resume=True)
    assert len(metrics("out", "loss")) == updates


def test_a_timed_run_rehearses_its_pauses_and_leaves_nothing_of_that(tiny):
    pauses = {f"{kind}_interval": 1 for kind in ("eval", "checkpoint", "keep", "sample")}
    run("train", tiny, max_minutes=0.01, **pauses)
    run("train", "out/config.yaml", out_dir="again")
    names = [sorted(path.name for path in Path(folder).iterdir()) for folder in ("out", "again")]
    assert names[0] == names[1]
    assert weights("again") == weights("out")


def test_more_tokens_extend_a_run(tiny):
    run("train", tiny, max_tokens=640)
    run("train", tiny, max_tokens=1280, resume=True)
    assert metrics("out", "iter") == list(range(20))
    refused("already made 20", "train", tiny, max_tokens=640, resume=True)


def test_dataset_weights_are_shares_of_the_sequences(tiny):
    Path("a.txt").write_text("a" * 500)
    Path("b.txt").write_text("b" * 20000)
    Path("c.txt").write_text("c" * 10)
    keys = {"dataset": "a.txt,b.txt,c.txt", "overwrite": True, "eval_interval": 0}
    run("train", tiny, dataset_weights="1,0,0", checkpoint_interval=20, **keys)

    # A model that knows only "a" has a loss that counts the rows of "b".
    def losses(shares):
        frozen = {"init_from": "out", "out_dir": "frozen", "learning_rate": 0, "max_iters": 5}
        run("train", tiny, dataset_weights=shares, **frozen, **keys)
        return metrics("frozen", "loss")

    a, b = losses("1,0,0")[0], losses("0,2,0")[0]
    assert b > a + 1
    assert losses("0.75,0.25,0") == pytest.approx([0.75 * a + 0.25 * b] * 5, rel=1e-4)
    for shares, words in [("1,2", "3 entries"), ("0,0,0", "all 0"), ("1,1,1", "c.txt")]:
        refused(words, "train", tiny, dataset_weights=shares, **keys)
    refused("dataset_weights", "train", tiny, dataset_weights="1,-1,x", **keys)


@pytest.mark.parametrize(
    ("keys", "rates"),
    [
        ({"lr_schedule": "linear"}, [1 / 3, 2 / 3, 1, 0.85, 0.7, 0.55, 0.4, 0.25]),
        (
            {"lr_schedule": "wsd", "cooldown_fraction": 0.5},
            [1 / 3, 2 / 3, 1, 1, 1, 0.775, 0.55, 0.325],
        ),
    ],
)
def test_schedules(tiny, keys, rates):
    run("train", tiny, max_iters=8, warmup_iters=2, **keys)
    assert metrics("out", "lr") == pytest.approx([rate / 100 for rate in rates])


def test_a_changed_rate_is_taken_and_logged(tiny):
    run("train", tiny, max_iters=10, lr_decay_iters=20)
    run("train", tiny, resume=True, learning_rate=5e-3)
    run("train", tiny, out_dir="lower", learning_rate=5e-3, warmup_iters=1)
    assert metrics("out", "lr")[10:] == pytest.approx(metrics("lower", "lr")[10:])
    assert "step 10: learning_rate changes from 0.01 to 0.005" in Path("out/log.txt").read_text()


def test_init_from_a_run_names_the_checkpoint(tiny):
    run("train", tiny)
    run("train", tiny, out_dir="plain", eval_interval=0, checkpoint_interval=20)
    for source, taken in [("out", "best/"), ("plain/", "last/")]:
        result = run("train", tiny, init_from=source, out_dir="next", overwrite=True, max_iters=1)
        assert f"starting from {taken}" in result.err


def test_kept_models_and_samples(tiny):
    extras = {"keep_interval": 8, "sample_interval": 8, "sample_prompt": "the cat"}
    run("train", tiny, out_dir="plain")
    run("train", tiny, out_dir="short", max_iters=16, warmup_iters=2, lr_decay_iters=20)
    run("train", tiny, **extras)
    assert weights("out") == weights("plain")
    assert sorted(folder.name for folder in Path("out").glob("step_*")) == ["step_16", "step_8"]
    assert Path("out/step_16/model.safetensors").read_bytes() == weights("short")
    samples = Path("out/samples.txt").read_text()
    assert re.findall(r"=== step (\d+) ===\nthe cat", samples) == ["8", "16", "20"]
    drawn = row("sample", m="out/step_16", p="the cat", k=16, seed=1337, device="cpu")["text"]
    assert f"step 16 ===\nthe cat{drawn.removeprefix('the cat')}\n" in samples

    run("train", tiny, overwrite=True)
    assert not list(Path("out").glob("step_*"))
    assert not Path("out/samples.txt").exists()
    refused("sample_prompt", "train", tiny, out_dir="new", sample_interval=1, sample_prompt="Ω")
    assert not Path("new").exists()


@pytest.mark.parametrize("keys", [{}, {"grad_keep_fraction": 0.3, "dtype": "bfloat16"}])
def test_muon_resumes_exactly(tiny, keys):
    run("train", tiny, out_dir="whole", **MUON, **keys)
    run("train", tiny, max_iters=7, warmup_iters=2, lr_decay_iters=20, threads=1, **MUON, **keys)
    run("train", tiny, resume=True, **MUON, **keys)
    assert weights("out") == weights("whole")
    assert metrics("out", "loss")[-1] < 0.8 * metrics("out", "loss")[0]
    refused(["muon", "offload"], "train", tiny, out_dir="new", offload="host", **MUON)


def test_muon_alone_moves_only_the_blocks_matrices(tiny):
    run("train", tiny, optimizer="muon", learning_rate=0)
    assert metrics("out", "lr") == [0] * 20
    assert metrics("out", "loss")[-1] < 0.95 * metrics("out", "loss")[0]


@pytest.mark.parametrize("keys", [{}, {"grad_keep_fraction": 0.3}])
def test_an_offloaded_update_has_the_embeddings_rate(tiny, keys):
    keys = keys | {"embedding_lr": 0.05, "tie_embeddings": False}
    run("train", tiny, **keys)
    run("train", tiny, out_dir="host", offload="host", **keys)
    assert weights("host") == weights("out")


@pytest.mark.skipif(not HAS_MPI, reason="there is no MPI here")
@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        (3, {"shard_optimizer": True}),
        (4, {"tensor_parallel": 4}),
        (4, {"pipeline_parallel": 2}),
        (4, {"tensor_parallel": 2, "shard_optimizer": True}),
    ],
)
@pytest.mark.costly
def test_muon_gives_the_same_run_on_any_ranks_and_resumes_on_one(tiny, ranks, keys):
    common = MUON | {"learning_rate": 2e-3, "warmup_iters": 0, "lr_decay_iters": 8}
    run("train", tiny, out_dir="one", max_iters=8, **common)
    run("train", tiny, prefix=mpirun(ranks), max_iters=5, sample_interval=5, **common, **keys)
    run("train", tiny, resume=True, max_iters=8, **common)
    for key in ("loss", "grad_norm"):
        assert metrics("out", key) == pytest.approx(metrics("one", key), abs=1e-4), key


def test_shapes_that_transformers_lacks_are_refused(tiny):
    refused("head_dim", "train", tiny, head_dim=16)
    refused("head_dim is 7", "train", tiny, model="qwen3", head_dim=7)


@pytest.mark.parametrize(
    ("keys", "note"),
    [
        ({"muon_lr": 0.5}, "muon_lr and muon_momentum are not used"),
        ({"cooldown_fraction": 0.9}, "cooldown_fraction is not used"),
        ({"dataset": "text.txt,./text.txt"}, "more than once"),
    ],
)
def test_a_likely_slip_gets_a_note(tiny, keys, note):
    assert note in run("train", tiny, max_iters=1, **keys).err


def test_a_resume_names_what_it_leaves_or_cannot_take(tiny):
    assert "note" not in run("train", tiny).err
    assert "out/last" in run("train", tiny, "--resume", max_iters=30, eval_interval=0).err
    Path("other.txt").write_text(Path("text.txt").read_text()[:2000])
    refused("val_dataset", "train", tiny, "--resume", max_iters=40, val_dataset="other.txt")


def test_a_run_that_cannot_fit_its_minutes_says_so_at_once(tiny):
    assert "even that takes" in run("train", tiny, max_minutes=1e-6).err
    assert metrics("out", "iter") == [0]
