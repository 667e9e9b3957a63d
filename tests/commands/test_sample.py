import json
import math
import re
from collections import Counter
from pathlib import Path

import pytest
from program import FAMILIES, MODELS, refused, row, rows, run

LLAMA = MODELS / "llama"


def first_tokens(device, seeds, **keys):
    common = {"m": LLAMA, "p": "1 2 3", "k": 1, "num_samples": 4096, "dtype": "float32"}
    return [
        (sample["ids"][0], sample["logprobs"][0])
        for seed in seeds
        for sample in rows("sample", seed=seed, device=device, **common, **keys)
    ]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, 0, 1), (0.6, 0, 1), (1.5, 9, 1), (1, 0, 0.7), (2, 20, 0.8)],
)
@pytest.mark.costly
def test_draws_follow_the_distribution(device, temperature, top_k, top_p):
    logprobs = dict(first_tokens(device, [0], temperature=1000, top_k=0))
    assert sum(map(math.exp, logprobs.values())) == pytest.approx(1, abs=1e-5)
    ranked = sorted(logprobs, key=logprobs.get, reverse=True)[: top_k or None]
    odds = {token: math.exp(logprobs[token] / temperature) for token in ranked}
    kept = {}
    for token in ranked:
        if sum(kept.values()) < top_p * sum(odds.values()):
            kept[token] = odds[token]

    draws = first_tokens(device, range(1, 6), temperature=temperature, top_k=top_k, top_p=top_p)
    counts = Counter(token for token, _ in draws)
    assert set(counts) <= set(kept)
    expected = {token: len(draws) * odd / sum(kept.values()) for token, odd in kept.items()}
    chi_squared = sum((counts[token] - mean) ** 2 / mean for token, mean in expected.items())
    freedom = len(kept) - 1
    # The 99.99th percentile, by Wilson and Hilferty's approximation.
    limit = freedom * (1 - 2 / (9 * freedom) + 3.72 * math.sqrt(2 / (9 * freedom))) ** 3
    assert chi_squared < limit


def test_a_seed_repeats_and_samples_differ(device):
    samples = rows("sample", m=LLAMA, k=30, seed=5, num_samples=3, device=device)
    assert samples == rows("sample", m=LLAMA, k=30, seed=5, num_samples=3, device=device)
    assert len({tuple(sample["ids"]) for sample in samples}) == 3


def test_a_presence_penalty_stops_repeats():
    ids = row("sample", m=LLAMA, k=30, temperature=0, presence_penalty=1000)["ids"]
    assert len(set(ids)) == 30


def test_a_full_context_goes_on_from_its_latest_half():
    ids = [1, *row("sample", m=LLAMA, p="1", k=50, temperature=0, device="cpu")["ids"]]
    half = " ".join(map(str, ids[21:41]))
    assert row("sample", m=LLAMA, p=half, k=10, temperature=0, device="cpu")["ids"] == ids[41:]
    refused("context", "sample", m=LLAMA, p="1 " * 41)


def test_text_and_metrics(tiny):
    run("train", tiny, tokenizer="byte")
    result = run("sample", "-m", "out", "--start", "café", "-k", 9, "--num-samples", 2)
    assert result.stdout.decode().count("café") >= 2
    assert re.search(
        r"Max memory used \(RSS\): [\d.]+ GB\n"
        r"Prompt processing \(prefill\): +5 tokens in +[\d.]+ s \([\d.]+ token/s\)\n"
        r"Token generation  \(decode\): +16 tokens in +[\d.]+ s \([\d.]+ token/s\)\n$",
        result.err,
    )


def test_a_character_that_the_tokenizer_lacks_is_placed(tiny):
    run("train", tiny, max_iters=1)
    refused(["character 5", "Z"], "sample", m="out", p="the Zoo")


def test_generation_stops_at_any_end_token(tiny):
    run("train", tiny)
    whole = row("sample", m="out", k=20, temperature=0)["ids"]
    Path("out/best/generation_config.json").write_text(
        f'{{"eos_token_id": [1000, {whole[3]}], "do_sample": false}}'
    )
    assert row("sample", m="out", k=20)["ids"] == whole[: whole.index(whole[3]) + 1]
    assert row("sample", "--ignore-eos", m="out", k=20)["ids"] == whole


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.costly
def test_every_device_agrees_with_the_cpu_and_every_family_trains(family, device):
    Path("ids.bin").write_bytes(bytes(b for i in range(500) for b in (i * i % 37, 0)))
    model = {"m": MODELS / family, "dtype": "float32"}
    losses = [row("eval", data="ids.bin", stride=7, device=d, **model) for d in (device, "cpu")]
    assert losses[0]["tokens"] == 499
    assert losses[0]["loss"] == pytest.approx(losses[1]["loss"], abs=1e-4)
    ours, cpu = (row("sample", p="3 1 4", k=60, temp=0, device=d, **model) for d in (device, "cpu"))
    assert ours["ids"] == cpu["ids"]
    assert ours["logprobs"] == pytest.approx(cpu["logprobs"], abs=2e-4)

    Path("tune.yaml").write_text("{dataset: ids.bin, block_size: 16, max_iters: 30, eval_iters: 2}")
    run("train", "tune.yaml", init_from=MODELS / family, learning_rate=1e-2, device=device)
    before, after = rows("eval", "-m", MODELS / family, "-m", "out/tune", data="ids.bin")
    assert after["loss"] < before["loss"] - 0.5


def test_a_prompt_goes_through_the_chat_template(tiny):
    run("train", tiny, tokenizer="byte", vocab_size=257, block_size=64, max_iters=1)
    refused("--chat-template", "sample", "--instruct", m="out", p="Hi")
    Path("out/best/backspool.json").unlink()
    file = Path("out/best/tokenizer.json")
    added = [{"id": 256, "content": "<over>", "special": True}]
    file.write_text(json.dumps(json.loads(file.read_text()) | {"added_tokens": added}))
    turns = "{% for m in messages %}{{ m.role }}:{{ m.content }}<over>{% endfor %}"
    file.with_name("chat_template.jinja").write_text(turns + "assistant:")
    Path("other.jinja").write_text("!" + turns)

    def prompt(*flags, **keys):
        ids = row("sample", *flags, m="out", p="Hi", k=1, **keys)["prompt_ids"]
        return row("tokenize", "--decode", m="out", p=" ".join(map(str, ids)))["text"]

    assert prompt("--instruct") == "user:Hi<over>assistant:"
    assert prompt(system="Be brief") == "system:Be brief<over>user:Hi<over>assistant:"
    assert prompt(chat_template="other.jinja") == "!user:Hi<over>"
    drawn = row("sample", "--instruct", m="out", p="Hi", k=9999, top_k=0, temperature=9, seed=1)
    assert drawn["ids"].index(256) == len(drawn["ids"]) - 1
