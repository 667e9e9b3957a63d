"""Many prompts at once, stop strings and speculation."""

import json
import math
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest
from program import HAS_MPI, MODELS, mpirun, refused, row, rows, run, stand_in_cards

LLAMA = MODELS / "llama"
EXACT = {"m": LLAMA, "dtype": "float32"}


def write_prompts(lines):
    Path("prompts.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return "prompts.jsonl"


def mixed_lines(count):
    dice = random.Random(0)
    choices = [{"temperature": 0}, {"top_p": 0.8}, {"min_p": 0.2}, {"repetition_penalty": 1.5}]
    choices += [{"frequency_penalty": 0.5}, {"speculate": 3}, {"stop": [" 7", " 2 "]}, {}]
    return [
        {"prompt": dice.choices(range(37), k=dice.randint(1, 30)), "k": dice.randint(0, 50)}
        | dice.choice(choices)
        for _ in range(count)
    ]


def assert_same(ours, theirs):
    assert len(ours) == len(theirs)
    for one, other in zip(ours, theirs, strict=True):
        assert one["logprobs"] == pytest.approx(other["logprobs"], abs=1e-4)
        for key in ("prompt_ids", "ids", "text", "finish_reason"):
            assert one[key] == other[key]


def test_each_line_gives_what_it_would_alone(device):
    lines = mixed_lines(300)
    results = rows("sample", prompts=write_prompts(lines), seed=9, device=device, **EXACT)
    assert [result["index"] for result in results] == list(range(300))
    for number in range(0, 300, 23):
        keys = dict(lines[number], seed=results[number]["seed"], device=device)
        keys["prompt"] = " ".join(map(str, keys["prompt"]))
        stops = [f"--stop={stop}" for stop in keys.pop("stop", [])]
        assert_same([results[number]], rows("sample", *stops, **keys, **EXACT))


def test_a_card_that_runs_ahead_of_the_host_gives_the_same():
    lines = [line for line in mixed_lines(70) if "speculate" not in line]
    common = EXACT | {"prompts": write_prompts(lines), "seed": 1}
    on_card = rows("sample", device="cuda", env=stand_in_cards("n"), **common)
    assert_same(on_card, rows("sample", device="cpu", **common))


@pytest.mark.skipif(not HAS_MPI, reason="it needs MPI")
@pytest.mark.parametrize("layout", ["tensor_parallel", "pipeline_parallel"])
@pytest.mark.costly
def test_ranks_give_the_same(layout):
    common = EXACT | {"prompts": write_prompts(mixed_lines(20)), "seed": 1, "device": "cpu"}
    assert_same(rows("sample", prefix=mpirun(2), **common, **{layout: 2}), rows("sample", **common))


def test_lines_may_be_text_or_messages(tiny):
    run("train", tiny, tokenizer="byte", block_size=64, max_iters=1)
    Path("t.jinja").write_text("{% for m in messages %}{{ m.content }}{{ end }}{% endfor %}")
    lines = [
        {"messages": [{"role": "user", "content": "é"}], "end": "!", "n": 2},
        {"prompt": "b", "system": "S", "id": 7, "max_tokens": 1},
        {"prompt": "c", "end": "?"},
        {"messages": [{"role": "user", "content": "d"}], "chat_template_kwargs": {"end": "."}},
    ]
    Path("prompts.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, lines)))
    results = rows("sample", m="out", prompts="prompts.jsonl", chat_template="t.jinja", k=3)
    prompts = [bytes(result["prompt_ids"]).decode() for result in results]
    assert prompts == ["é!", "é!", "Sb", "c?", "d."]
    assert [len(result["ids"]) for result in results] == [3, 3, 1, 3, 3]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "JSON"),
        ("[1]", "prompt or messages"),
        ('{"text": "1"}', "prompt or messages"),
        ('{"prompt": [99]}', "vocabulary"),
        ('{"prompt": []}', "no tokens"),
        ('{"prompt": [{"role": "user", "content": "a"}]}', "under messages"),
        ('{"prompt": [1], "top_p": 2}', "top_p"),
        ('{"prompt": [1], "temperature": "hot"}', "temperature"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "tokenizer"),
    ],
)
def test_a_bad_line_is_named(line, cause):
    Path("prompts.jsonl").write_text('{"prompt": [1]}\n\n' + line)
    refused(["prompts.jsonl, line 3", cause], "sample", m=LLAMA, prompts="prompts.jsonl")


def test_an_empty_name_is_not_taken_for_the_default(tiny):
    run("train", tiny, max_iters=1)
    refused("prompts is empty", "sample", m="out", prompts="")
    refused("data is empty", "eval", m="out", data="")


def test_an_option_replaces_a_bad_default_of_the_models():
    shutil.copytree(LLAMA, "model")
    Path("model/generation_config.json").write_text('{"top_k": -1, "repetition_penalty": 0}')
    common = {"p": "1 2", "k": 9, "seed": 0, "repetition_penalty": 1}
    assert row("sample", m="model", **common) == row("sample", m=LLAMA, top_k=0, **common)
    refused("repetition_penalty", "sample", m="model")


def test_a_stop_that_the_shell_did_not_expand_gets_a_note():
    assert "a line end is $'" in run("sample", m=LLAMA, k=1, stop="\\n").err


def test_a_stop_string_may_span_tokens(tiny):
    run("train", tiny, tokenizer="byte", max_iters=30)
    common = {"m": "out", "p": "the", "k": 60, "seed": 2}
    whole = row("sample", **common)
    assert whole["finish_reason"] == "length"
    stop = whole["text"][20:24]
    cut = row("sample", "--stop", "never", "--stop", stop, **common)
    assert cut["text"] == whole["text"].split(stop)[0]
    assert cut["finish_reason"] == "stop"
    assert run("sample", stop=stop, **common).out == f"the{cut['text']}\n"
    assert row("sample", stop=whole["text"][-2:] + "never", **common) == whole


@pytest.mark.parametrize("keys", [{"temperature": 0}, {"top_k": 2, "frequency_penalty": 0.02}])
def test_speculation_changes_no_token(device, keys):
    common = EXACT | keys | {"p": "1 2 3 1 2", "k": 90, "seed": 3, "device": device}
    assert_same(rows("sample", speculate=5, **common), rows("sample", **common))


def test_speculation_keeps_the_distribution(device):
    """Two sets of samples with different seeds, by Pearson's test of homogeneity."""
    common = EXACT | {"k": 5, "top_k": 2, "temperature": 2, "num_samples": 4000, "device": device}
    # With the likeliest continuation in the prompt, guesses are made, and often right.
    prompt = "1 2 3"
    prompt += row("sample", p=prompt, k=25, temperature=0, **EXACT)["text"]
    plain, guessed = (
        Counter(tuple(sample["ids"]) for sample in rows("sample", p=prompt, **common, **keys))
        for keys in ({"seed": 1}, {"seed": 2, "speculate": 4})
    )
    cells = plain.keys() | guessed.keys()
    chi_squared = sum((plain[c] - guessed[c]) ** 2 / (plain[c] + guessed[c]) for c in cells)
    freedom = len(cells) - 1
    assert freedom > 10
    assert (
        chi_squared < freedom * (1 - 2 / (9 * freedom) + 3.72 * math.sqrt(2 / (9 * freedom))) ** 3
    )


def test_bench_serve_reports_its_figures():
    keys = {"clients": 3, "prompt_tokens": 70, "new_tokens": 4, "rounds": 1}
    figures = row("bench", "serve", "char-cpu", **keys)
    for name in ("decode_tokens_per_s", "output_tokens_per_s", "first_token_ms"):
        assert figures[name] > 0
