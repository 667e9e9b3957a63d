"""Rewards, and `eval --task generate`."""

import json
import os
from pathlib import Path

import pytest
from feedback import BY_LENGTH, assistant, python_command, read_records, sums, user, write_records
from program import HAS_MPI, attempt, metrics, mpirun, refused, row, rows, run, weights


def scores(model, records, **keys):
    data = write_records("records.jsonl", records)
    return row("eval", m=model, task="generate", data=data, max_new_tokens=8, **keys)


def test_a_reward_sees_what_sample_prints(talkers, device):
    model, keys = talkers[0], {"device": device, "dtype": "float32"}
    prompts = write_records("prompts.jsonl", [{"prompt": s["prompt"]} for s in sums(4)])
    printed = rows("sample", m=model, prompts=prompts, instruct=True, temperature=0, k=8, **keys)
    texts = [line["text"] for line in printed]
    records = [
        {"prompt": sums(4)[0]["prompt"], "answer": f" {texts[0]}\n"},
        {"prompt": [user(sums(4)[1]["prompt"])], "answer": texts[1]},
        {"messages": [user(sums(4)[2]["prompt"]), assistant("dropped")], "Answer": texts[2]},
        {"question": sums(4)[3]["prompt"], "answer": texts[3] + "?"},
    ]
    found = scores(model, records, reward="exact", replies="kept.jsonl", **keys)
    assert (found["reward"], found["reward_stderr"], found["examples"]) == (0.75, 0.25, 4)
    kept = read_records("kept.jsonl")
    assert [line["completion"] for line in kept] == texts
    assert [line["reward"] for line in kept] == [1, 1, 1, 0]
    assert scores(model, records, reward="number", limit=2, **keys)["examples"] == 2
    both = scores(model, records, reward="exact", reward_command=python_command(BY_LENGTH), **keys)
    assert both["reward"] == 0.75 + sum(map(len, texts)) / 4


def test_eval_refuses_what_it_cannot_score(talkers):
    keys = {"m": talkers[0], "task": "generate"}
    keys |= {"data": write_records("records.jsonl", [{"prompt": "1", "answer": "none"}])}
    refused("needs a reward", "eval", **keys)
    refused(["jsonl:1", "no number"], "eval", reward="number", **keys)
    refused("replace the data", "eval", reward="exact", replies="records.jsonl", **keys)
    refused("--task generate", "eval", reward="exact", **keys | {"task": "loss"})


def test_a_command_starts_once_and_gets_records_as_data(talkers):
    code = (
        "import sys\nlog = open('heard', 'a')\nlog.write('started\\n')\n"
        "for line in sys.stdin: log.write(line); log.flush(); print(1)"
    )
    awkward = "$(touch made) `touch made`; touch made\n'\" " + "x" * 300_000
    records = [record | {"note": awkward} for record in sums(4)]
    keys = {"num_generations": 2, "max_new_tokens": 4, "max_iters": 2, "val_fraction": 0}
    keys |= {"dataset": write_records("records.jsonl", records), "examples_per_update": 2}
    run("train", init_from=talkers[0], reward_command=python_command(code), out_dir="out", **keys)
    first, *lines = Path("heard").read_text().splitlines()
    assert first == "started" and not Path("made").exists()
    heard, drawn = [*map(json.loads, lines)], read_records("out/rollouts.jsonl")
    assert [line.pop("completion") for line in heard] == [line["text"] for line in drawn]
    assert len(heard) == 8 and all(line in records for line in heard)


def failing(fault):
    """It answers two updates, and then does that."""
    return (
        "import json, os, sys, time\nopen('pid', 'w').write(str(os.getpid()))\n"
        f"for n, line in enumerate(sys.stdin):\n if n == 12: {fault}\n"
        " else: print(len(json.loads(line)['completion']))"
    )


@pytest.fixture
def grpo(talkers):
    keys = {"init_from": talkers[0], "dataset": write_records("records.jsonl", sums(8))}
    keys |= {"num_generations": 3, "max_new_tokens": 6, "examples_per_update": 2, "max_iters": 4}
    return keys | {"eval_interval": 0, "out_dir": "out", "device": "cpu", "learning_rate": 1e-3}


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("sys.exit(3)", "ended with status 3 after 0 of 6"),
        ("print('nan')", "gave nan for reply 1"),
        ("print('good')", "'good', which is not a number"),
        ("os.fork() or time.sleep(1000); os._exit(4)", "ended with status 4"),
        ("pass", "silent"),
        ("time.sleep(1000)", "silent"),
    ],
)
def test_a_command_that_fails_ends_the_run_after_a_save(grpo, fault, words):
    keys = {"reward_command": "exec " + python_command(failing(fault))}
    keys |= {"reward_timeout": 3} if words == "silent" else {}
    refused(["reward_command", words, "step 2 is saved"], "train", status=1, **grpo, **keys)
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("pid").read_text()), 0)
    mended = grpo | {"reward_command": python_command(BY_LENGTH), "reward_timeout": 300}
    run("train", resume=True, **mended)
    run("train", **mended | {"out_dir": "whole"})
    assert weights("out") == weights("whole")
    assert metrics("out", "reward") == metrics("whole", "reward")


@pytest.mark.skipif(not HAS_MPI, reason="it needs MPI")
def test_a_failure_ends_every_rank(grpo):
    command = python_command(failing("sys.exit(3)"))
    result = attempt("train", prefix=mpirun(2), reward_command=command, threads=1, **grpo)
    assert result.returncode != 0 and "ended with status 3" in result.err
    assert json.loads(Path("out/last/trainer.json").read_text())["step"] == 2


def test_a_checkpoint_neither_publishes_a_command_nor_has_eval_run_one(grpo):
    command = python_command(BY_LENGTH + "\n# secret")
    run("train", **grpo | {"reward_command": command, "eval_interval": 4})
    assert "secret" not in Path("out/best/trainer.json").read_text()
    refused("needs a reward", "eval", m="out/last", task="generate")


def test_a_stray_line_moves_no_reward_however_slow_the_command(grpo):
    """It is slow on an update's last reply, so the line that is one too many comes late."""
    code = (
        "import sys, time\nfor n, line in enumerate(sys.stdin):\n"
        " if n == 7: print(99)\n if n % 6 == 5: time.sleep(0.3)\n print(n)"
    )
    words = ["more than one line", "step 1 is saved"]
    refused(words, "train", status=1, reward_command=python_command(code), **grpo)
    assert [line["reward"] for line in read_records("out/rollouts.jsonl")] == [*range(6)]


@pytest.mark.parametrize(
    "command",
    [
        python_command("for line in open('/dev/stdin'): print(True)"),
        "while read -r line; do echo +1; done",
        "cat | while read -r line; do echo true; done",
        python_command("import sys\nfor two in zip(sys.stdin, sys.stdin): print('1\\n1e0')"),
    ],
)
def test_a_command_may_read_and_write_in_any_usual_way(talkers, command):
    assert scores(talkers[0], sums(4), reward_command=command)["reward"] == 1


def test_a_records_own_fields_are_kept(talkers):
    own = {"text": "a", "completion": "b", "reward": "c", "record_reward": "d"}
    code = "import json, sys\nfor s in sys.stdin: print(json.loads(s)['record_completion'] == 'b')"
    keys = {"reward_command": python_command(code), "replies": "kept.jsonl"}
    assert scores(talkers[0], [sums(1)[0] | own], **keys)["reward"] == 1
    (kept,) = read_records("kept.jsonl")
    names = ["text", "record_completion", "record_record_reward", "record_reward", "reward"]
    assert [kept[name] for name in names] == [*"abcd", 1]

    keys |= {"reward_command": "exit 3", "replies": "unscored.jsonl", "data": "records.jsonl"}
    refused("status 3", "eval", status=1, m=talkers[0], task="generate", max_new_tokens=8, **keys)
    assert read_records("unscored.jsonl") == [kept | {"reward": None}]


def test_runs_are_compared_only_on_the_same_prompts_and_rules(grpo):
    records = [{"prompt": s["prompt"], "gold": s["answer"]} for s in sums(8)]
    keys = grpo | {"reward": "number", "answer_field": "gold", "max_iters": 1, "val_fraction": 0.25}
    write_records("records.jsonl", records)
    run("train", **keys)
    assert row("eval", m="out", task="generate", reward="exact")["examples"] == 2
    refused("no field 'answer'", "eval", m="out", task="generate", answer_field="answer")
    run("train", **keys | {"out_dir": "short", "max_new_tokens": 2})
    refused("different rules", "eval", "-m", "out", "-m", "short", task="generate")
    assert len(rows("eval", "-m", "out", "-m", "short", task="generate", max_new_tokens=2)) == 2
    run("train", **keys | {"out_dir": "more", "val_fraction": 0.5})
    refused("different text", "eval", "-m", "out", "-m", "more", task="generate")
