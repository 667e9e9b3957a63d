"""Tokenizers in GGUF files: llama.cpp splits text as we do, or the export says why not."""

import json
import random
import unicodedata
from pathlib import Path

import pytest
from llama_cpp import needs_llama_cpp, serving
from program import prose, refused, row, run
from vocabularies import END, convert, encode_each, hf, random_text, tokenizers

gguf = pytest.importorskip("gguf")
pre, normalizers = tokenizers.pre_tokenizers, tokenizers.normalizers

LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
TEKKEN = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
SPLITTERS = {
    "dbrx": [LLAMA3],
    "qwen35": [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
    ],
    "seed-coder": [
        "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}{1}| ?[^\\s\\p{L}\\p{N}\r\n]+|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"  # noqa: E501
    ],
    "tekken": [TEKKEN],
    "gpt-4o": [
        TEKKEN.replace("M}]+|", f"M}}]+{ENDINGS}|").replace(
            r"*|\p{N}|", f"*{ENDINGS}|\\p{{N}}{{1,3}}|"
        )
    ],
    "deepseek-coder": ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-\ud7ff]+", r"\p{N}"],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[一-龥\u3040-ゟ゠-ヿ]+",
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",  # noqa: E501
    ],
}
# The characters at which llama.cpp's own patterns differ from the published ones.
FLAWS = dict.fromkeys(
    ["tekken", "gpt-4o"],
    lambda c: not c.isascii() and unicodedata.category(c) in ("Lu", "Ll", "Lt", "Mn", "Mc", "Me"),
)
FLAWS |= {"deepseek-coder": lambda c: not c.isascii() and c.isspace(), "deepseek-v3": "~".__eq__}
TEXTS = [random_text(random.Random(seed)) for seed in range(1000)]


def split_by(*patterns):
    stages = [pre.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
    return pre.Sequence([*stages, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


def learnt(pre_tokenizer=None, size=300, texts=None):
    """Its merges know of no words, so its tokens show wherever `pre_tokenizer` cuts."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = split_by(), tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(texts or [prose(200)], trainer)
    tokenizer.pre_tokenizer = pre_tokenizer or pre.ByteLevel(add_prefix_space=False)
    return tokenizer


def save(tokenizer, spare_rows=0, generation=None, **settings):
    tokenizer.add_special_tokens([END])
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    sizes |= {"num_hidden_layers": 1, "vocab_size": tokenizer.get_vocab_size() + spare_rows}
    config = hf.LlamaConfig(**sizes, bos_token_id=None, eos_token_id=None)
    hf.LlamaForCausalLM(config).save_pretrained("model")
    tokenizer.save("model/tokenizer.json")
    Path("model/tokenizer_config.json").write_text(json.dumps({"eos_token": END} | settings))
    Path("model/generation_config.json").write_text(json.dumps(generation or {}))


def export():
    """The file's keys, and the notes."""
    notes = run("export", m="model", o="model.gguf").err
    return {k: v.contents() for k, v in gguf.GGUFReader("model.gguf").fields.items()}, notes


def check_texts(tokenizer, texts):
    ours = encode_each("model", texts, tokenizer.token_to_id(END))
    with serving("model.gguf") as ask:
        for text, ids in zip(texts, ours, strict=True):
            assert ask("/tokenize", content=text)["tokens"] == ids, ascii(text)
        text = f"One{END}two, é\n"
        with_ends = ask("/tokenize", content=text, add_special=True)["tokens"]
    assert with_ends == row("tokenize", m="model", p=text)["ids"]


@needs_llama_cpp
@pytest.mark.parametrize("name", ["gpt2", "llama2", "llama3", "qwen2.5"])
def test_published_vocabularies(name, tmp_path):
    tokenizer = convert(name, tmp_path)
    save(tokenizer, spare_rows=3)
    notes = run("export", m="model", o="model.gguf").err
    assert ("NFC" in notes) == (name == "qwen2.5")
    composed = [unicodedata.normalize("NFC", text) for text in TEXTS]
    check_texts(tokenizer, composed if "NFC" in notes else TEXTS)


@needs_llama_cpp
@pytest.mark.parametrize("name", ["smollm", *SPLITTERS])
def test_each_way_to_split(name):
    digits = pre.Sequence([pre.Digits(True), pre.ByteLevel(add_prefix_space=False)])
    tokenizer = learnt(digits if name == "smollm" else split_by(*SPLITTERS[name]), 3000, TEXTS)
    tokenizer.model.ignore_merges = name == "tekken"
    save(tokenizer)
    keys, notes = export()
    assert keys["tokenizer.ggml.pre"] == name
    assert ("otherwise" in notes) == (name in FLAWS)
    is_flawed = FLAWS.get(name, lambda c: False)
    check_texts(tokenizer, ["".join(c for c in text if not is_flawed(c)) for text in TEXTS])


@needs_llama_cpp
@pytest.mark.parametrize("opening", ["{{ bos_token }} ", ""])
def test_a_sentencepiece_chat(opening, tmp_path):
    tokenizer = convert("llama2", tmp_path)
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    template = opening + "{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}"
    save(tokenizer, bos_token="<s>", chat_template=template)
    notes = run("export", m="model", o="model.gguf").err
    assert ("begin a plain prompt" if opening else "follows a special token") in notes
    options = notes.partition("pass it ")[2].split()[:2]
    assert bool(options) == (not opening)
    messages = [{"role": "user", "content": "Hello there"}]
    Path("chat.json").write_text(json.dumps(messages))
    with serving("model.gguf", *options) as ask:
        prompt = ask("/apply-template", messages=messages)["prompt"]
        theirs = ask("/tokenize", content=prompt, add_special=True)["tokens"]
    assert theirs == row("tokenize", m="model", messages="chat.json")["ids"]


def test_templates_stops_and_sampling():
    tokenizer = learnt()
    tokenizer.add_special_tokens(["<turn>", "<a>", "<b>"])
    tokenizer.add_tokens(["<think>"])
    usual = "{% for m in messages %}{{ m.content }}<turn>{% endfor %}"
    generation = {
        "eos_token_id": [301, 302],
        "temperature": 0.5,
        "top_k": 7,
        "suppress_tokens": [9],
    }
    save(tokenizer, 1, generation, chat_template={"default": usual, "tool_use": "tools"})
    keys, notes = export()
    stops = [keys[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot", "eom")]
    assert [keys["tokenizer.ggml.tokens"][stop] for stop in stops] == [END, "<turn>", "<a>"]
    assert "may go on past" in notes and "<b>" in notes
    kinds = [gguf.TokenType(kind).name for kind in keys["tokenizer.ggml.token_type"][299:]]
    assert kinds == ["NORMAL", *["CONTROL"] * 3, "USER_DEFINED", "CONTROL", "UNUSED"]
    assert keys["tokenizer.ggml.suppress_tokens"] == [9, 305]
    assert keys[gguf.Keys.Tokenizer.CHAT_TEMPLATE] == usual
    assert keys[gguf.Keys.Tokenizer.CHAT_TEMPLATE_N.format(name="tool_use")] == "tools"
    general = gguf.Keys.General
    assert (keys[general.SAMPLING_TEMP], keys[general.SAMPLING_TOP_K]) == (0.5, 7)


def two_openings():
    return tokenizers.processors.TemplateProcessing("a b $A", None, [("a", 5), ("b", 6)])


@pytest.mark.parametrize(
    ("word", "change"),
    [
        ("NFKC", lambda t: setattr(t, "normalizer", normalizers.NFKC())),
        ("add_prefix_space", lambda t: setattr(t, "pre_tokenizer", pre.ByteLevel())),
        ("[a-z]+", lambda t: setattr(t, "pre_tokenizer", split_by("[a-z]+"))),
        ("no pattern", lambda t: setattr(t, "pre_tokenizer", split_by())),
        ("neither", lambda t: setattr(t, "pre_tokenizer", None)),
        ("byte_fallback", lambda t: setattr(t, "pre_tokenizer", pre.Metaspace())),
        ("ignore_merges", lambda t: setattr(t.model, "ignore_merges", True)),
        ("rstrip", lambda t: t.add_tokens([tokenizers.AddedToken("<x>", rstrip=True)])),
        ("post_processor", lambda t: setattr(t, "post_processor", two_openings())),
    ],
)
def test_what_cannot_be_expressed_is_refused_by_name(word, change):
    tokenizer = learnt()
    change(tokenizer)
    save(tokenizer)
    refused(["tokenizer.json", word, "GGUF"], "export", m="model", o="model.gguf")
    assert not list(Path().glob("model.gguf*"))
