"""Penalties and min-p, against transformers' own processors and OpenAI's formula."""

import json
import shutil
from pathlib import Path

import pytest
from program import MODELS, row, rows, run
from vocabularies import convert, tokenizers

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")
PROMPT = [3, 1, 4, 1, 5, 9, 2, 6]
OURS = {"p": " ".join(map(str, PROMPT)), "dtype": "float32", "ignore_eos": True}


@pytest.fixture
def model():
    with torch.no_grad():
        yield hf.AutoModelForCausalLM.from_pretrained(MODELS / "llama", dtype=torch.float32)


@pytest.mark.parametrize("penalty", [0.7, 1.3])
def test_the_models_repetition_penalty_applies(model, device, penalty):
    shutil.copytree(MODELS / "llama", "model")
    keys = {"repetition_penalty": penalty, "do_sample": False, "max_new_tokens": 30}
    Path("model/generation_config.json").write_text(json.dumps(keys))
    theirs = model.generate(torch.tensor([PROMPT]), eos_token_id=None, **keys)[0, len(PROMPT) :]
    assert row("sample", m="model", device=device, **OURS)["ids"] == theirs.tolist()
    assert row("sample", m="model", repetition_penalty=1, **OURS)["ids"] != theirs.tolist()


def test_frequency_and_presence_penalties_count_only_drawn_tokens(model, device):
    ids, counts = list(PROMPT), torch.zeros(model.config.vocab_size)
    for _ in range(30):
        logits = model(torch.tensor([ids])).logits[0, -1]
        ids.append(int((logits - 0.3 * counts + 0.4 * (counts > 0)).argmax()))
        counts[ids[-1]] += 1
    assert counts.max() > 1
    keys = {"frequency_penalty": 0.3, "presence_penalty": -0.4, "temperature": 0, "k": 30}
    ours = row("sample", m=MODELS / "llama", device=device, **keys, **OURS)
    assert ours["ids"] == ids[len(PROMPT) :]


@pytest.mark.parametrize(("temperature", "top_p", "min_p"), [(1.0, 1, 0.2), (2.0, 0.8, 0.4)])
def test_min_p_keeps_the_same_tokens(model, device, temperature, top_p, min_p):
    ids = torch.tensor([PROMPT])
    steps = [
        hf.TemperatureLogitsWarper(temperature),
        hf.TopPLogitsWarper(top_p),
        hf.MinPLogitsWarper(min_p),
    ]
    kept = hf.LogitsProcessorList(steps)(ids, model(ids).logits[:, -1])[0].isfinite().nonzero()
    assert 1 < len(kept) < 30
    keys = {"temperature": temperature, "top_p": top_p, "min_p": min_p, "num_samples": 2000}
    drawn = rows("sample", m=MODELS / "llama", k=1, seed=0, device=device, **keys, **OURS)
    assert {sample["ids"][0] for sample in drawn} == set(kept.flatten().tolist())


def test_a_reply_lacks_the_space_that_sentencepiece_puts_first(tiny):
    theirs = convert("llama2", Path())
    theirs.save("tokenizer.json")
    run("train", tiny, tokenizer="tokenizer.json", eval_interval=0)
    Path("short.jinja").write_text("{{ messages[0].content }}")
    keys = {"m": "out", "p": "the cat", "k": 3, "temperature": 0}
    continued, reply = row("sample", **keys), row("sample", chat_template="short.jinja", **keys)
    assert reply["text"] == theirs.decode(reply["ids"])
    assert continued["text"].startswith(" ") and not reply["text"].startswith(" ")


@pytest.mark.parametrize("key", ["bad_words_ids", "suppress_tokens"])
def test_only_suppress_tokens_bans_an_eos(model, key):
    likeliest = int(model(torch.tensor([PROMPT])).logits[0, -1].argmax())
    keys = {"eos_token_id": likeliest, "do_sample": False, "max_new_tokens": 6}
    keys[key] = [[likeliest], [0]] if key == "bad_words_ids" else [likeliest]
    shutil.copytree(MODELS / "llama", "model")
    Path("model/generation_config.json").write_text(json.dumps(keys))
    theirs = model.generate(torch.tensor([PROMPT]), **keys)[0, len(PROMPT) :].tolist()
    assert row("sample", m="model", p=OURS["p"], dtype="float32")["ids"] == theirs
    assert (theirs == [likeliest]) == (key == "bad_words_ids")


def test_a_prompt_does_not_end_with_the_eos_that_a_tokenizer_appends(chat_model):
    shutil.copytree(chat_model, "model")
    plain = row("sample", m="model", p="the cat", k=1)["prompt_ids"]
    theirs = tokenizers.Tokenizer.from_file("model/tokenizer.json")
    eos = ("<|endoftext|>", theirs.token_to_id("<|endoftext|>"))
    theirs.post_processor = tokenizers.processors.TemplateProcessing(f"$A {eos[0]}", None, [eos])
    theirs.save("model/tokenizer.json")
    assert row("tokenize", m="model", p="the cat")["ids"] == [*plain, eos[1]]
    assert row("sample", m="model", p="the cat", k=1)["prompt_ids"] == plain


def test_a_chat_model_that_stops_at_once_suggests_instruct(chat_model):
    shutil.copytree(chat_model, "model")
    keys = {"m": "model", "p": "the cat", "temperature": 0, "k": 3}
    assert "--instruct" not in run("sample", **keys).err
    Path("model/generation_config.json").write_text(json.dumps({"eos_token_id": list(range(272))}))
    assert "--instruct" in run("sample", **keys).err
    assert "--instruct" not in run("sample", "--instruct", **keys).err
