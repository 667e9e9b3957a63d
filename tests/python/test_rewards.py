"""Reward functions, as trl calls them."""

import json
import time
from pathlib import Path

import pytest
from feedback import BY_LENGTH, assistant, pairs, python_command, read_records, sums, user
from package import backspool
from program import weights


@pytest.fixture
def grpo(talkers):
    keys = {"init_from": talkers[0], "dataset": sums(8), "out_dir": "out", "device": "cpu"}
    keys |= {"num_generations": 3, "max_new_tokens": 6, "examples_per_update": 2, "max_iters": 3}
    return keys | {"eval_interval": 0, "learning_rate": 1e-3, "quiet": True}


def by_length(completions, **_):
    return [len(text) for text in completions]


def test_functions_are_added_and_may_abstain(grpo):
    heard = []

    def listens(prompts, completions, completion_ids, answer):
        heard.extend(zip(prompts, completions, completion_ids, answer, strict=True))
        return [None] * len(prompts)

    backspool.train(reward=[by_length, listens], **grpo)
    drawn = read_records("out/rollouts.jsonl")
    assert [call[1:3] for call in heard] == [(line["text"], line["ids"]) for line in drawn]
    assert all({"prompt": call[0], "answer": call[3]} in sums(8) for call in heard)
    backspool.train(reward_command=python_command(BY_LENGTH), **grpo | {"out_dir": "other"})
    assert weights("out") == weights("other")


def test_a_reply_that_no_function_scores_has_no_advantage(grpo):
    backspool.train(reward=lambda **_: [-1, None, -3, None, None, None], **grpo | {"max_iters": 1})
    assert [line["reward"] for line in read_records("out/rollouts.jsonl")] == [-1, -2, -3] + [
        -2
    ] * 3


def test_messages_give_messages(talkers):
    heard = {}

    def listens(**keywords):
        heard.update(keywords)
        return [0.5, 1]

    data = [{"prompt": [user("1 + 1")], "hint": 3}, {"messages": [user("2 + 1"), assistant("3")]}]
    keys = {"task": "generate", "data": data, "max_new_tokens": 6, "reward": listens}
    assert backspool.evaluate(talkers[0], **keys)["reward"] == 0.75
    assert heard["prompts"] == [[user("1 + 1")], [user("2 + 1")]]
    assert [reply[0]["role"] for reply in heard["completions"]] == ["assistant"] * 2
    assert heard["hint"] == [3, None]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        (lambda: [1], "gave 1 number for 6 replies"),
        (lambda: [float("nan")] * 6, "gave nan"),
        (lambda: ["good"] * 6, "gave 'good'"),
        (lambda: dict.fromkeys(range(6), 1), "gave a dict"),
        (lambda: time.sleep(1000), "reward_timeout"),
    ],
)
def test_a_function_that_fails_ends_the_run_after_a_save(grpo, fault, words):
    calls = []

    def fickle(**keywords):
        calls.append(1)
        return fault() if len(calls) == 2 else by_length(**keywords)

    keys = {"reward_timeout": 1} if words == "reward_timeout" else {}
    with pytest.raises(backspool.Error, match=f"fickle.*{words}.*step 1 is saved") as caught:
        backspool.train(reward=fickle, **grpo, **keys)
    assert isinstance(caught.value.__cause__, ZeroDivisionError) == ("Zero" in words)
    assert json.loads(Path("out/last/trainer.json").read_text())["step"] == 1
    with pytest.raises(backspool.InputError, match="pass it again"):
        backspool.train(resume=True, **grpo)
    backspool.train(reward=by_length, resume=True, **grpo)
    assert weights("out") == weights(backspool.train(reward=by_length, **grpo | {"out_dir": "all"}))


def test_pairs_may_be_a_list(talkers):
    run = backspool.train(init_from=talkers[0], dataset=pairs(8), max_iters=1, quiet=True)
    assert run.metrics[-1]["val_reward_accuracy"] in (0, 1)
