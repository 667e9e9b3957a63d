"""DPO, distillation and GRPO in every way that a run can be carried out, and their data."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from feedback import (
    BY_LENGTH,
    assistant,
    pairs,
    python_command,
    read_records,
    sums,
    user,
    write_records,
)
from program import (
    FAMILIES,
    HAS_MPI,
    MODELS,
    metrics,
    mpirun,
    refused,
    row,
    rows,
    run,
    shared,
    stand_in_cards,
)

JOBS = ["dpo", "grpo", "distill on text", "distill on prompts"]


@pytest.fixture
def keys_of(talkers):
    def keys_of(job, **changes):
        chats = [{"prompt": p["prompt"], "completion": p["chosen"]} for p in pairs(16)]
        records = {"dpo": pairs(16), "distill on text": chats}.get(job, sums(16))
        keys = {"init_from": talkers[0], "dataset": write_records("data.jsonl", records)}
        keys |= {"out_dir": "out", "device": "cpu", "dtype": "float32", "val_fraction": 0.25}
        keys |= {"max_iters": 4, "decay_lr": False, "warmup_iters": 0, "learning_rate": 1e-3}
        keys |= {"examples_per_update": 4, "eval_interval": 2, "log_interval": 1, "eps": 1e-5}
        if job == "grpo":
            keys |= {"reward_command": python_command(BY_LENGTH), "kl_beta": 0.1}
        if job.startswith("distill"):
            keys |= {"teacher": talkers[1]}
        if job in ("grpo", "distill on prompts"):
            keys |= {"num_generations": 3, "max_new_tokens": 7}
        return keys | changes

    return keys_of


def figures(out_dir):
    lines = read_records(f"{out_dir}/metrics.jsonl")
    return [{key: value for key, value in line.items() if key != "tokens_per_s"} for line in lines]


def write_table(name, records):
    with open(name, "w", newline="") as file:
        table = csv.DictWriter(file, records[0])
        table.writeheader()
        table.writerows(records)
    return name


def check_alike(out_dir, other):
    for key in ("loss", "grad_norm", "val_loss"):
        assert metrics(out_dir, key) == pytest.approx(metrics(other, key), rel=1e-3, abs=1e-4), key


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("lora", [{}, {"lora_rank": 4, "weights": "q8_0"}], ids=["whole", "qlora"])
def test_a_resumed_run_ends_with_the_same_bytes(keys_of, job, lora):
    keys = keys_of(job, **lora)
    run("train", **keys | {"out_dir": "whole"})
    assert min(metrics("whole", "grad_norm")) > 0
    assert max(metrics("whole", "logprob_gap"), default=0) < 1e-4
    run("train", **keys | {"max_iters": 2})
    rollouts = Path("out/rollouts.jsonl")
    if rollouts.exists():  # As a run that was killed after its save leaves it.
        rollouts.write_text(rollouts.read_text() + '{"iter": 2, "prom')
    run("train", resume=True, out_dir="out", max_iters=4, device="cpu", threads=1)
    assert figures("out") == figures("whole")
    for file in [*Path("whole").glob("last/*.safetensors"), *Path("whole").glob("rollouts.jsonl")]:
        assert file.read_bytes() == (Path("out") / file.relative_to("whole")).read_bytes()
    assert rollouts.exists() == ("num_generations" in keys)


@pytest.mark.parametrize("job", JOBS)
def test_how_a_run_is_carried_out_changes_no_result(keys_of, job):
    keys = keys_of(job)
    run("train", **keys)
    ways = [
        {"batch_size": 1, "recompute": "true"},
        {"offload": "host"},
        {"device": "cuda", "env": stand_in_cards("n")},
    ]
    if HAS_MPI:
        ways.append({"prefix": mpirun(2), "threads": 1})
    for way in ways:
        run("train", **keys | way | {"out_dir": "other", "overwrite": True})
        check_alike("other", "out")


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize(
    "way", [{"offload": "host"}, {"lora_rank": 4, "weights": "q8_0"}], ids=["offloaded", "qlora"]
)
def test_bfloat16_learns_as_float32_does(keys_of, job, way, device):
    """Rounding may change a drawn reply, so only given text is compared closely."""
    keys = keys_of(job, device=device, batch_size=3, **way) | {"kl_beta": 0}
    run("train", **keys | {"out_dir": "exact"})
    run("train", **keys | {"dtype": "bfloat16"})
    assert min(metrics("out", "grad_norm")) > 0
    assert max(metrics("out", "logprob_gap"), default=0) < 0.02
    if "num_generations" not in keys:
        assert metrics("out", "loss") == pytest.approx(metrics("exact", "loss"), rel=0.05, abs=0.02)


def test_an_adapter_learns_the_tokens_that_a_template_adds(keys_of):
    keys = {"dataset": write_records("text.jsonl", [{"text": "1 + 1 so yes no! " * 20}] * 4)}
    keys |= {"tokenizer": "byte", "n_layer": 1, "n_head": 2, "n_embd": 32, "block_size": 96}
    run("train", out_dir="base", max_iters=1, eval_interval=0, device="cpu", **keys)
    for job in ("dpo", "grpo"):
        keys = keys_of(job, init_from="base/last", chat_template="chatml", lora_rank=4, max_iters=1)
        assert "trains their rows too" in run("train", **keys | {"out_dir": job}).err
        run("sample", m=f"{job}/last", p="1", instruct=True, max_new_tokens=2)


@pytest.mark.skipif(not HAS_MPI, reason="it needs MPI")
def test_a_rank_may_have_nothing_to_do(keys_of):
    keys = keys_of("grpo", examples_per_update=1, num_generations=4, offload="host", threads=1)
    run("train", **keys)
    run("train", prefix=mpirun(2), **keys | {"out_dir": "other"})
    check_alike("other", "out")


def test_a_new_adapters_reference_is_its_base(keys_of, talkers):
    keys = keys_of("grpo", lora_rank=4, kl_beta=5, learning_rate=1e-2, lora_train_tokens="none")
    run("train", **keys)
    run("train", **keys | {"kl_reference": talkers[0], "out_dir": "other"})
    check_alike("other", "out")


def test_equal_rewards_teach_nothing(keys_of, talkers):
    constant = python_command("import sys\nfor line in sys.stdin: print(0.1)")
    run("train", **keys_of("grpo", reward_command=constant, kl_beta=0, weight_decay=0))
    assert metrics("out", "grad_norm") == metrics("out", "loss") == [0] * 4
    assert 0 <= max(metrics("out", "logprob_gap")) < 1e-4
    same = row("eval", m="out/last", reference=talkers[0], data=talkers[0].parent / "chats.jsonl")
    assert same["kl_divergence"] == 0


def test_grpo_learns_an_answer(keys_of):
    records = [record | {"answer": "It is 1.0"} for record in sums(16)]
    keys = keys_of("grpo", reward="number", reward_command="", kl_beta=0, num_generations=8)
    keys |= {"dataset": write_records("ones.jsonl", records), "max_iters": 24, "eval_interval": 8}
    run("train", **keys | {"learning_rate": 3e-3})
    rewards = metrics("out", "reward")
    assert sum(rewards[:2]) / 2 < 0.5 and sum(rewards[-4:]) / 4 > 0.8
    assert metrics("out", "val_reward")[-1] == 1
    assert row("eval", m="out", task="generate") == {"model": "out", "task": "generate"} | {
        "reward": 1,
        "reward_stderr": 0,
        "examples": 4,
    }
    log = Path("out/log.txt").read_text()
    assert "the best reply has the reward 1" in log and "the worst reply has the reward 0" in log
    assert "Reward" in Path("out/loss.svg").read_text()
    refused("--task generate", "eval", m="out")


def test_dpo_learns_a_preference(keys_of, talkers):
    run("train", **keys_of("dpo", max_iters=6))
    assert metrics("out", "val_loss")[0] == pytest.approx(0.693147, abs=1e-5)
    accuracies = metrics("out", "val_reward_accuracy")
    assert (accuracies[0], accuracies[-1]) == (0, 1)
    scores = row("eval", m="out", reference=talkers[0])
    assert (scores["reward_accuracy"], scores["examples"]) == (1, 4)


def test_every_spelling_of_a_pair_is_the_same(keys_of):
    def spellings(p):
        ask, good, bad = user(p["prompt"]), assistant(p["chosen"]), assistant(p["rejected"])
        told = {side: {"from": "gpt", "value": p[side]} for side in ("chosen", "rejected")}
        return [
            p,
            {"prompt": [ask], "chosen": [good], "rejected": [bad]},
            {"prompt": [ask], "chosen": good, "rejected": p["rejected"]},
            {"chosen": [ask, good], "rejected": [ask, bad]},
            {"prompt": "x", "chosen": [ask, good], "rejected": [ask, bad], "messages": [ask, good]},
            {"conversations": [{"from": "human", "value": p["prompt"]}], **told},
            {"instruction": p["prompt"], "input": "", "output": "x", **told},
            {"input": p["prompt"], "chosen": p["chosen"], "rejected": p["rejected"]},
            {"messages": [ask, good], "chosen": p["chosen"], "rejected": p["rejected"]},
            {"messages": [ask, good], "chosen": [good], "rejected": [bad]},
            {"prompt": [ask], "chosen": [ask, good], "rejected": [ask, bad]},
            {
                "input": {"messages": [ask]},
                "preferred_output": [good],
                "non_preferred_output": [bad],
            },
        ]

    keys, found = keys_of("dpo", max_iters=1, overwrite=True, eval_interval=0), set()
    for records in zip(*map(spellings, pairs(4)), strict=True):
        write_records("data.jsonl", records)
        run("train", **keys)
        found.add(Path("out/last/reference.json").read_text())
        cells = [
            {k: v if isinstance(v, str) else json.dumps(v) for k, v in r.items()} for r in records
        ]
        run("train", **keys | {"dataset": write_table("data.csv", cells)})
        found.add(Path("out/last/reference.json").read_text())
    assert len(found) == 1


def test_a_pairs_prompt_is_whole_and_is_not_learnt(keys_of):
    system, hello = {"role": "system", "content": "s"}, assistant("hi")
    ask, good, bad = user("1"), assistant("yes"), assistant("no")
    keys = keys_of("dpo", max_iters=0, eval_interval=0, overwrite=True)

    def shown(**record):
        write_records("data.jsonl", [record] * 4)
        return next(line for line in run("train", **keys).err.splitlines() if "⟦" in line)

    for start, before in [([system, ask], [ask]), ([hello, ask], [hello, ask])]:
        whole = shown(chosen=[*start, good], rejected=[*start, bad])
        for prompt in (start, start[:1]):
            assert shown(prompt=prompt, chosen=[*before, good], rejected=[*before, bad]) == whole
    assert shown(instruction="1", history=[["2", "so"]], chosen="yes", rejected="no") == shown(
        prompt=[user("2"), assistant("so"), ask], chosen="yes", rejected="no"
    )
    people = json.dumps([{"role": "cook"}])
    assert "cook" in shown(prompt="1", chosen=people, rejected="no")

    write_records("data.jsonl", [{"task": "1", "chosen": "yes", "rejected": "no"}] * 4)
    refused(["no prompt", "prompt_field", "'task'"], "train", **keys)
    table = write_table("data.csv", [{"chosen": [ask, good], "rejected": [ask, bad]}] * 4)
    refused("as Python prints them", "train", **keys | {"dataset": table})


def test_labels_for_kto_are_refused_in_any_spelling(keys_of):
    keys, reply = keys_of("dpo", max_iters=1), {"prompt": "1", "completion": "2"}
    chat = {"messages": [user("1"), assistant("2")]}
    for record, labels in [(reply, [1, 0]), (reply, ["True", "False"]), (chat, [True, False])]:
        write_records("data.jsonl", [record | {"label": label} for label in labels] * 2)
        refused(["jsonl:1", "KTO"], "train", **keys)
    write_records("data.jsonl", [reply | {"label": label} for label in range(4)])
    run("train", **keys)


def test_a_conversation_beside_its_prompt_is_distilled_as_given(keys_of):
    keys = keys_of("distill on text", max_iters=1)
    write_records(
        "data.jsonl", [s | {"messages": [user(s["prompt"]), assistant("1")]} for s in sums(8)]
    )
    run("train", **keys)
    assert not Path("out/rollouts.jsonl").exists()


def test_a_reference_on_pairs_is_held_as_the_model_is(keys_of, talkers):
    run("train", **keys_of("dpo", lora_rank=4, weights="q4_0", max_iters=0))
    scores = rows(
        "eval", "-m", "out/last", "-m", talkers[0], data="data.jsonl", reference=talkers[0]
    )
    assert [score["reward_accuracy"] for score in scores] == [0, 0]


def test_eval_finds_the_accuracy_that_qlora_did(keys_of, talkers):
    """The margins are small enough for 8-bit activations to turn some of them."""
    keys = keys_of("dpo", lora_rank=4, weights="q8_0", learning_rate=2e-5, val_fraction=0.5)
    write_records("data.jsonl", pairs(64))
    run("train", **keys)
    accuracy = metrics("out", "val_reward_accuracy")[-1]
    found = row("eval", m="out/last", reference=talkers[0])
    assert abs(found["reward_accuracy"] - accuracy) * found["examples"] <= 1  # One may be a tie.


def test_two_texts_share_their_start_as_a_prompt(keys_of):
    keys = keys_of("dpo", max_iters=1)
    write_records("data.jsonl", [{"chosen": "Q: 1 A: yes", "rejected": "Q: 1 A: no"}] * 4)
    assert "Q: 1 A: ⟦yes" in run("train", **keys).err


@pytest.mark.parametrize(("name", "count"), [("polite.jsonl", 500), ("dpo_en_demo.jsonl", 201)])
def test_real_pairs_are_read(talkers, name, count):
    data = shared(f"preferences/{name}")
    keys = {"init_from": talkers[0], "dataset": data, "block_size": 8000, "device": "cpu"}
    assert row("info", **keys)["tokens_per_update"] > 0
    said = run("train", **keys | {"block_size": 250, "max_iters": 0, "eval_interval": 0}).err
    assert f"read {count} pairs" in said


def test_what_is_too_long_is_left_out_and_counted(keys_of):
    keys = keys_of("dpo", max_iters=1)
    write_records("data.jsonl", [*pairs(7), pairs(1)[0] | {"rejected": "no " * 40}][::-1])
    assert "5 to train on, 2 held out, and 1 left out as too long" in run("train", **keys).err
    refused(["no pair", "fits in 8 tokens"], "train", **keys | {"block_size": 8, "out_dir": "new"})
    keys = keys_of("grpo", max_iters=1, overwrite=True, block_size=28, max_new_tokens=50)
    assert "left out as too long" in run("train", **keys).err
    assert max(len(r["prompt_ids"] + r["ids"]) for r in read_records("out/rollouts.jsonl")) <= 28


def test_what_cannot_work_is_refused(keys_of, talkers, chat_model):
    for job, changes, words in [
        ("grpo", {"num_generations": 1}, "at least 2"),
        ("grpo", {"temperature": 0}, "temperature"),
        ("grpo", {"reward_command": "", "objective": "grpo"}, "needs a reward"),
        ("grpo", {"reward": "function"}, "only Python or C++"),
        ("grpo", {"reward": "exact", "answer_field": "gold"}, ["jsonl:1", "'gold'"]),
        ("grpo", {"objective": "dpo"}, ["jsonl:1", "no chosen"]),
        ("dpo", {"dataset_weights": 1}, "dataset_weights"),
        ("dpo", {"objective": "distill"}, "needs a teacher"),
        ("distill on text", {"teacher": chat_model}, "another tokenizer"),
    ]:
        refused(words, "train", **keys_of(job, **changes))
    keys = keys_of("dpo")
    write_records("data.jsonl", [{"prompt": "1", "completion": "2", "label": False}] * 4)
    refused("KTO", "train", **keys)
    refused("KTO", "train", objective="dpo", **keys)
    assert not Path("out").exists()


def test_a_resume_refuses_another_teacher_or_other_answers(keys_of, talkers):
    shutil.copytree(talkers[1], "teacher")
    run("train", **keys_of("distill on prompts", teacher="teacher", max_iters=1))
    again = {"resume": True, "out_dir": "out", "max_iters": 2, "device": "cpu"}
    refused("has changed", "train", teacher=talkers[0], **again)
    Path("teacher").rename("moved")
    run("train", teacher="moved", **again)
    write_records("data.jsonl", [record | {"answer": 9} for record in sums(16)])
    refused("dataset", "train", **again)


def grid(keys, **swept):
    lines = [f"{name}: {json.dumps(str(value))}" for name, value in keys.items()]
    lines += [f"sweep: {json.dumps(swept)}", "sample: {max_new_tokens: 4}"]
    Path("grid.yaml").write_text("\n".join(lines))
    return "grid.yaml"


def test_a_sweep_of_grpo_ranks_by_reward(keys_of):
    file = grid(keys_of("grpo", max_iters=2), max_new_tokens=[1, 30])
    short, long = rows("sweep", file)
    assert long["best_val_reward"] == metrics("out/max_new_tokens30", "val_reward")[-1]
    assert long["best_val_reward"] > short["best_val_reward"]
    drawn = read_records("out/max_new_tokens30/rollouts.jsonl")
    assert long["tokens"] == sum(len(line["prompt_ids"] + line["ids"]) for line in drawn)
    report = Path("out/report.md").read_text()
    assert (
        f"highest validation reward, {long['val_reward']:.3f}, comes from max_new_tokens 30"
        in report
    )
    assert "cross-entropy" not in report and "per byte" not in report
    assert run("sweep", file, reward_timeout=600).err.count("skipped") == 2
    refused("no run uses dpo_beta", "sweep", grid(keys_of("grpo"), dpo_beta=[0.1, 0.2]))


def test_a_sweep_compares_only_what_is_measured_alike(keys_of, talkers):
    def report(job, **swept):
        found = rows("sweep", grid(keys_of(job, max_iters=2, overwrite=True), **swept))
        return found, Path("out/report.md").read_text()

    assert "lowest validation loss" in report("dpo", learning_rate=[1e-4, 1e-3])[1]
    found, text = report("dpo", dpo_beta=[0.1, 1])
    best = max(run["best_val_reward_accuracy"] for run in found)
    assert f"highest validation reward accuracy, {best:.3f}" in text
    for job, key, values in [
        ("distill on text", "distill_temperature", [1, 2]),
        ("distill on prompts", "teacher", [*map(str, talkers)]),
        ("grpo", "reward", ["exact", "number"]),
    ]:
        text = report(job, **{key: values})[1]
        assert (
            f"differ in {key}" in text and "comes from" not in text and "different text" not in text
        )


def test_a_sweep_knows_its_teacher_by_its_weights(keys_of, talkers):
    shutil.copytree(talkers[1], "teacher")
    file = grid(keys_of("distill on text", teacher="teacher", max_iters=1), seed=[1])
    run("sweep", file)
    Path("teacher").rename("moved")
    assert "from step 1" in run("sweep", file, teacher="moved", max_iters=2).err
    shutil.rmtree("moved")
    shutil.copytree(talkers[0], "moved")
    refused("is not that of the run", "sweep", file, teacher="moved", max_iters=2)


@pytest.mark.parametrize("job", ["dpo", "grpo"])
def test_minutes_become_updates(keys_of, job):
    keys = keys_of(job, max_minutes=0.01)
    del keys["max_iters"]
    run("train", **keys)
    assert metrics("out", "loss")


def test_bench_times_an_update_and_its_parts(talkers):
    keys = {"examples_per_update": 2, "prompt_tokens": 8, "new_tokens": 4, "rounds": 1}
    for objective, parts in [("dpo", ["reference"]), ("grpo", ["generate", "reward"])]:
        found = row("bench", "train", "char-cpu", objective=objective, device="cpu", **keys)
        total = sum(found[f"{part}_seconds"] for part in [*parts, "train"])
        assert found["update_seconds"] == pytest.approx(total, rel=1e-4)
    assert found["logprob_gap"] < 1e-4
    keys = {"teacher": talkers[1], "batch_size": 1, "block_size": 8, "rounds": 1, "device": "cpu"}
    assert row("bench", "train", talkers[0], **keys)["update_seconds"] > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_trains_on_a_shared_prompt_as_it_samples(family, device):
    keys = {"examples_per_update": 2, "num_generations": 3, "prompt_tokens": 70, "new_tokens": 6}
    keys |= {"objective": "grpo", "rounds": 1, "dtype": "float32", "device": device}
    assert row("bench", "train", MODELS / family, **keys)["logprob_gap"] < 1e-5


def test_the_memory_plan_counts_the_teacher(keys_of, talkers):
    keys = keys_of("distill on text", batch_size=1)
    del keys["teacher"]
    alone = row("info", **keys)["peak_gib"] * 2**30
    weights = (talkers[1] / "model.safetensors").stat().st_size
    assert row("info", teacher=talkers[1], **keys)["peak_gib"] * 2**30 > alone + weights * 0.9
