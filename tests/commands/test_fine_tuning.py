"""What a run that starts from a model chooses, and that its choices of memory change no result."""

import json
import os
import random
import re
from pathlib import Path

import pytest
from chats import turns, write_records
from program import HAS_MPI, metrics, mpirun, prose, refused, row, run, weights


def chats(count, seed=0):
    generator = random.Random(seed)
    texts = [prose(generator.randint(1, 9), generator.random()) for _ in range(2 * count)]
    return [{"messages": turns(*pair)} for pair in zip(texts[::2], texts[1::2], strict=True)]


@pytest.fixture
def tune(chat_model):
    """The arguments of a fine-tune with nothing else set."""
    write_records("chats.jsonl", chats(100))
    return "train", "-m", chat_model, "--dataset=chats.jsonl", "--device=cpu"


def recorded(out_dir="out/run"):
    config = json.loads(Path(out_dir, "last/trainer.json").read_text())["config"]
    return {key: values[0] for key, values in config.items() if values}


@pytest.mark.parametrize(("keys", "rate"), [({}, 5e-5), ({"lora_rank": 4}, 3e-4)])
def test_the_defaults_suit_a_small_set(tune, chat_model, keys, rate):
    longest = turns("a", "x" * 1200)
    write_records("chats.jsonl", [*chats(99), {"messages": longest}])
    log = run(*tune, **keys).err
    config = recorded()
    assert float(config["learning_rate"]) == rate == pytest.approx(max(metrics("out/run", "lr")))
    assert (config["epochs"], config["examples_per_update"], config["max_iters"]) == (
        "3",
        "4",
        "69",
    )
    assert 1200 < int(config["block_size"]) <= 1280 and config["batch_size"] == "1"
    assert metrics("out/run", "step") == [*range(0, 69, 7), 69]
    losses = metrics("out/run", "val_loss")
    assert losses[-1] < losses[0] and "warning" not in log
    assert losses[-1] == pytest.approx(row("eval", m="out/run/last")["loss"], abs=1e-5)
    choices = re.search("^chose .*", log, re.MULTILINE)[0]
    for key in ("learning_rate", "epochs", "examples_per_update", "block_size", "recompute"):
        assert f"{key} {config[key]}" in choices


def test_keys_that_are_set_are_not_chosen(tune):
    log = run(*tune, batch_size=5, learning_rate=1e-3, max_iters=2, optimizer="muon").err
    assert "examples_per_update" not in recorded() and "epochs" not in recorded()
    assert (recorded()["batch_size"], recorded()["muon_lr"]) == ("5", "0.0005")
    assert "learning_rate" not in re.search("chose .*", log)[0]
    assert f"{5 * int(recorded()['block_size'])} in each update" in log


def test_text_gets_them_too(tune, chat_model):
    Path("text.txt").write_text(prose(2500))
    run("train", m=chat_model, dataset="text.txt", block_size=32, device="cpu")
    assert float(recorded()["learning_rate"]) == 5e-5 and 48 <= int(recorded()["max_iters"]) < 100


def test_an_update_has_so_many_examples_and_an_epoch_has_each_once(tune):
    write_records("chats.jsonl", [{"messages": turns("a" * i, "xy" * 9)} for i in range(1, 12)])
    run(*tune, examples_per_update=4, epochs=2, learning_rate=0, val_fraction=0)
    losses, whole = metrics("out/run", "loss"), row("eval", m="out/run", data="chats.jsonl")
    assert len(losses) == 6 and losses[:3] != losses[3:]
    for a, b, last in [losses[:3], losses[3:]]:
        assert (4 * a + 4 * b + 3 * last) / 11 == pytest.approx(whole["loss"], abs=1e-5)


@pytest.mark.parametrize("weighted", [False, True])
def test_the_shape_of_a_batch_changes_no_result(tune, weighted):
    keys = {"examples_per_update": 7, "max_iters": 15, "learning_rate": 1e-3, "eval_iters": 1}
    if weighted:
        write_records("more.jsonl", chats(20, seed=1))
        keys |= {"dataset": "more.jsonl", "dataset_weights": "1,2"}
    run(*tune, out_dir="chosen", **keys)
    shapes = [{"batch_size": 1, "recompute": True}, {"batch_size": 9, "block_size": 500}]
    if HAS_MPI and not weighted:
        shapes += [{"prefix": mpirun(2)}, {"prefix": mpirun(2), "pipeline_parallel": 2}]
    for shape in shapes:
        run(*tune, overwrite=True, **keys, **shape)
        for name in ("loss", "grad_norm", "train_loss", "val_loss"):
            assert metrics("out/run", name) == pytest.approx(metrics("chosen", name), rel=1e-4)


def test_a_run_resumes_with_what_it_chose(tune):
    keys = {"decay_lr": False, "warmup_iters": 0, "lr_decay_iters": 0}
    run(*tune, out_dir="whole", max_iters=30, **keys)
    run(*tune, max_iters=20, **keys)
    before = recorded()
    assert "chose" not in run("train", "--resume", max_iters=30, device="cpu").err
    assert recorded() == before | {"max_iters": "30", "resume": "true"}
    assert weights("out/run") == weights("whole")
    run("train", "--resume", max_iters=31, batch_size=1)
    refused("examples_per_update was 4", "train", "--resume", examples_per_update=5)


def test_a_timed_run_evaluates_about_ten_times(tune):
    run(*tune, max_minutes=0.03)
    updates, interval = int(recorded()["max_iters"]), int(recorded()["eval_interval"])
    assert interval == min(max((updates + 5) // 10, 5), 250)


def test_a_short_run_does_not_evaluate_after_every_update(tune):
    run(*tune, max_iters=7)
    assert metrics("out/run", "step") == [0, 5, 7]


def test_the_batch_and_recompute_fit_the_memory():
    """Without a tokenizer, `info` assumes 1,024 tokens."""
    memory = row("info", "--init_from", folder := model_of(1), device="cpu")
    assert memory["tokens_per_update"] == 32 * 1024
    room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    keys = {"init_from": model_of(int(room * 8)), "lora_rank": 4, "device": "cpu"}
    assert "recompute auto (nothing)" in run("info", init_from=folder, device="cpu").err
    assert row("info", recompute=False, **keys)["peak_gib"] > room
    assert "batch_size 1, recompute auto (the norms and" in run("info", **keys).err
    assert row("info", **keys)["peak_gib"] < room


def model_of(layers):
    """Only a config. A layer's activations for 1,024 tokens take over an eighth of a GiB."""
    config = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 32768}
    config |= {"vocab_size": 64, "num_attention_heads": 1, "num_hidden_layers": layers}
    Path(folder := f"layers{layers}").mkdir()
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder


def test_info_measures_the_data(tune, chat_model):
    log = run("info", *tune[1:]).err
    assert "examples_per_update 4, block_size " in log and "block_size 1024" not in log


def test_a_run_that_ends_worse_says_so(tune):
    assert "above the" in run(*tune, learning_rate=1, max_iters=3).err
    assert "even best/ is worse" in Path("out/run/log.txt").read_text()


def test_an_installed_config_is_found_by_its_name(tune):
    write_records("sums.jsonl", [{"question": "the cat", "answer": "sat"}] * 4)
    run("train", "finetune_chat", *tune[1:3], dataset="sums.jsonl", max_iters=1)
    assert recorded("out/finetune_chat")["lora_rank"] == "16"
    Path("own.yaml").write_text("base: modern\nvocab_size: 64\nn_layer: 1\n")
    assert row("info", "own.yaml")["model"] == "qwen3"
    assert row("info", "gpt2_124m")["n_layer"] == 12
    Path("gpt2_124m.yaml").write_text("vocab_size: 64\nn_layer: 1\n")
    assert row("info", "gpt2_124m.yaml")["n_layer"] == 1
    refused("no_such_config", "train", "no_such_config")
