"""A tokenizer's side files and settings, against transformers' AutoTokenizer."""

import json
import random
import shutil
from pathlib import Path

import pytest
from program import MODELS, prose, refused, row, run

hf = pytest.importorskip("transformers")
tk = pytest.importorskip("tokenizers")

SPECIALS = ["<unk>", "<s>", "</s>"]


def trained(form, specials=SPECIALS):
    """Small tokenizers in the published forms of GPT-2 and of Llama 2."""
    tokenizer = tk.Tokenizer(tk.models.BPE(byte_fallback=form != "bytes"))
    if form == "bytes":
        tokenizer.pre_tokenizer = tk.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tk.decoders.ByteLevel()
        alphabet = tk.pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = tk.pre_tokenizers.Metaspace()
        tokenizer.decoder = tk.decoders.Metaspace()
        alphabet = [*map(chr, range(33, 127)), "\n"]
    trainer = tk.trainers.BpeTrainer(special_tokens=specials, initial_alphabet=alphabet)
    tokenizer.train_from_iterator([prose(300)], trainer)
    if form != "bytes":
        marks = [tk.normalizers.Prepend("▁"), tk.normalizers.Replace(" ", "▁")]
        tokenizer.normalizer, tokenizer.pre_tokenizer = tk.normalizers.Sequence(marks), None
        tokenizer.post_processor = tk.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 1)]
        )
    return tokenizer


SIZE = trained("bytes").get_vocab_size()
LLAMA, GPT2 = {"tokenizer_class": "LlamaTokenizer"}, {"tokenizer_class": "GPT2TokenizerFast"}


def listed(tokens):
    return {"added_tokens_decoder": tokens}


# The form, the model's family, tokenizer_config.json, and any other files.
CASES = {
    "decoder": ("bytes", "llama", listed({SIZE: {"content": "<tool>"}}), {}),
    "decoder_by_number": (
        "bytes",
        "llama",
        listed({1000: {"content": "<pad>"}, 999: {"content": "<tool>", "lstrip": True}}),
        {},
    ),
    "decoder_flags": ("bytes", "llama", listed({2: {"content": "</s>", "rstrip": True}}), {}),
    "decoder_in_vocabulary": ("bytes", "llama", listed({9: {"content": "at"}}), {}),
    "decoder_hides_older_files": (
        "bytes",
        "llama",
        listed({}),
        {"added_tokens": {"<tool>": SIZE}, "special_tokens_map": {"pad_token": "<pad>"}},
    ),
    "decoder_with_a_role": (
        "marks",
        "llama",
        listed({999: {"content": "<pad>", "special": False}}) | {"pad_token": "<pad>"},
        {},
    ),
    "added_tokens": ("bytes", "llama", {}, {"added_tokens": {"<tool>": SIZE + 1, "<pad>": SIZE}}),
    "roles": ("bytes", "llama", {"pad_token": "<pad>", "eos_token": "<tool>"}, {}),
    "own_role": ("bytes", "llama", {"tool_token": "<tool>", "mask_token": "<pad>"}, {}),
    "additional": ("bytes", "llama", {"additional_special_tokens": ["<tool>", "<pad>"]}, {}),
    "extra": ("bytes", "llama", {"extra_special_tokens": {"tool_token": "<tool>"}}, {}),
    "map": (
        "bytes",
        "llama",
        {"eos_token": "</s>"},
        {
            "special_tokens_map": {
                "eos_token": {"content": "<pad>", "single_word": True},
                "additional_special_tokens": ["<tool>"],
            }
        },
    ),
    "split": ("bytes", "llama", {"split_special_tokens": True}, {"added_tokens": {"<tool>": SIZE}}),
    "prefix_space": ("bytes", "llama", GPT2 | {"add_prefix_space": True, "unk_token": None}, {}),
    "prefix_space_of_the_family": ("bytes", "gpt2", {"add_prefix_space": True}, {}),
    "prefix_space_of_no_class": ("bytes", "llama", {"add_prefix_space": True}, {}),
    "not_legacy": ("marks", "llama", LLAMA | {"legacy": False}, {}),
    "legacy": ("marks", "llama", LLAMA | {"legacy": True}, {}),
    "legacy_unsaid": ("marks", "llama", LLAMA, {}),
    "no_prefix_space": ("marks", "llama", LLAMA | {"add_prefix_space": False}, {}),
    "legacy_of_no_class": ("marks", "llama", {"legacy": False}, {}),
    "legacy_of_mistral": ("marks", "mistral", LLAMA | {"legacy": False}, {}),
    "template_wins": (
        "marks",
        "llama",
        LLAMA | {"add_bos_token": False, "add_eos_token": True},
        {},
    ),
    "marks_and_a_token": ("marks", "llama", LLAMA, {"added_tokens": {"<tool>": 999}}),
    "after_a_default": ("bytes", "gpt2", {"pad_token": "<pad>", "mask_token": "<tool>"}, {}),
    "named_twice": (
        "bytes",
        "llama",
        {"additional_special_tokens": ["<pad>"]},
        {"special_tokens_map": {"pad_token": {"content": "<pad>", "lstrip": True}}},
    ),
    "older_form_with_a_gap": ("older", "gpt2", listed({999: {"content": "<tool>"}}), {}),
    "older_form_and_map": (
        "older",
        "gpt2",
        {"add_bos_token": True},
        {"special_tokens_map": {"bos_token": "<s>"}},
    ),
    "older_form": (
        "older",
        "gpt2",
        {"add_bos_token": True, "add_eos_token": True, "bos_token": "<s>", "eos_token": "</s>"},
        {"added_tokens": {"<tool>": SIZE}},
    ),
}


def write(folder, form, family, config, others):
    folder = Path(folder)
    folder.mkdir()
    shutil.copy(MODELS / family / "config.json", folder)
    if form == "older":
        trained("bytes").model.save(str(folder))
    else:
        trained(form).save(str(folder / "tokenizer.json"))
    for name, content in ({"tokenizer_config": config} | others).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return hf.AutoTokenizer.from_pretrained(folder)


def texts():
    generator = random.Random(0)
    pieces = ["the", "cat", " ", " ", "\n", "<tool>", "<pad>", "<s>", "</s>", "a", "1"]
    return ["a<tool>b", " the" + "".join(generator.choices(pieces, k=300))]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_ids_are_those_of_transformers(case):
    reference = write("model", *case)
    for text in texts():
        assert row("tokenize", m="model", p=text)["ids"] == reference(text)["input_ids"]


@pytest.mark.parametrize(
    "name",
    ["added_tokens", "map", "not_legacy", "legacy_of_mistral", "older_form", "after_a_default"],
)
def test_a_saved_tokenizer_means_the_same_beside_another_model(tiny, name):
    reference = write("model", *CASES[name])
    family = "llama" if CASES[name][1] == "gpt2" else "gpt2"
    run("train", tiny, tokenizer="model", model=family, max_iters=1)
    run("train", tiny, "--resume", tokenizer="model", model=family, max_iters=2)
    saved, text = hf.AutoTokenizer.from_pretrained("out/last"), texts()[1]
    assert saved(text)["input_ids"] == reference(text)["input_ids"]
    assert row("tokenize", m="out", p=text)["ids"] == reference(text)["input_ids"]


def test_decoding_keeps_a_space_that_encoding_did_not_add():
    reference = write("model", *CASES["no_prefix_space"])
    ids = reference(" the cat", add_special_tokens=False)["input_ids"]
    ours = row("tokenize", "--decode", m="model", p=" ".join(map(str, ids)))["text"]
    assert ours == reference.decode(ids) == " the cat"


@pytest.mark.parametrize(
    ("name", "word"), [("template_wins", "add_bos_token"), ("decoder_by_number", "999")]
)
def test_a_setting_without_effect_is_noted(name, word):
    write("model", *CASES[name])
    assert word in run("tokenize", m="model", p="a").err


def test_a_pattern_that_the_class_would_replace_is_noted():
    write("model", "bytes", "qwen2", {}, {})
    assert "Qwen2Tokenizer" in run("tokenize", m="model", p="a").err


def test_what_cannot_be_read_is_named():
    shutil.copytree(MODELS / "llama", "model")
    Path("model/tokenizer.model").write_bytes(b"\n\x0e")
    for command in ("tokenize", "sample"):
        refused(["tokenizer.model", "save_pretrained"], command, m="model", p="1")
    run("sample", "--pre-tokenized", m="model", p="1", k=1)
    trained("bytes").save("model/tokenizer.json")
    Path("model/tokenizer_config.json").write_text('{"tokenizer_class": "GemmaTokenizer"}')
    assert "GemmaTokenizer" in run("tokenize", m="model", p="a").err
    Path("model/tokenizer_config.json").write_text('{"fast_tokenizer_files": ["t.4.0.json"]}')
    refused("fast_tokenizer_files", "tokenize", m="model", p="a")


@pytest.mark.parametrize(
    ("eos", "clue"),
    [("</s>", None), ("[EOS]", None), ("<eos>", None), ("<fin>", "config"), ("<fin>", "template")],
)
def test_a_tokenizer_file_of_any_name_keeps_its_eos(tiny, eos, clue):
    tokenizer = trained("bytes", ["<unk>", "<s>", eos])
    if clue == "template":
        tokenizer.post_processor = tk.processors.TemplateProcessing(
            single=f"$A {eos}", special_tokens=[(eos, 2)]
        )
    if clue == "config":
        Path("tokenizer_config.json").write_text(json.dumps({"eos_token": eos}))
    tokenizer.save("mine.json")
    Path("two.jsonl").write_text('{"text": "A"}\n{"text": "B"}\n')
    run("prepare", "two.jsonl", tokenizer="mine.json", o="tokens")
    ids = memoryview(Path("tokens/train.bin").read_bytes()[1024:]).cast("H").tolist()
    assert ids == [tokenizer.token_to_id("A"), 2, tokenizer.token_to_id("B"), 2]
    run("train", tiny, tokenizer="mine.json", max_iters=1)
    assert hf.AutoTokenizer.from_pretrained("out/last").eos_token == eos
    assert hf.AutoConfig.from_pretrained("out/last").eos_token_id == 2


def test_side_files_of_another_tokenizer_are_not_taken():
    write("model", *CASES["decoder"])
    mine = trained("bytes", ["<eos>"])
    mine.save("model/mine.json")
    assert row("tokenize", m="model/mine.json", p="<tool>")["ids"] == mine.encode("<tool>").ids
