"""Files as people save them work, and the others are refused with their cause."""

import json
import os
import random
import shutil
import struct
from pathlib import Path

import pytest
from program import MODELS, prose, refused, row, run, weights

SAVERS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf16_big": lambda text: b"\xfe\xff" + text.encode("utf-16-be"),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_any_way_of_saving_gives_the_same_run(tiny, save):
    documents = "\n\n".join(
        json.dumps({"text": prose(99, i)}, ensure_ascii=False) for i in range(9)
    )
    Path("more.jsonl").write_text(documents)
    Path("prompt.txt").write_text("café\nthe")
    folder = Path("mes données")
    folder.mkdir()
    for name in ("tiny.yaml", "text.txt", "more.jsonl", "prompt.txt"):
        (folder / name).write_bytes(save(Path(name).read_text()))
    run("train", tiny, dataset="text.txt,more.jsonl", max_iters=3)
    keys = {"dataset": f"~/text.txt,{folder}/*.jsonl", "out_dir": "~/out", "max_iters": 3}
    run("train", folder / "tiny.yaml", env={"HOME": str(folder.absolute())}, **keys)
    assert weights(folder / "out") == weights("out")
    plain, saved = (
        row("sample", m="out", f=f / "prompt.txt", k=3, seed=1) for f in (Path(), folder)
    )
    assert plain == saved


def test_numbers_and_booleans_as_people_write_them(tiny):
    Path("c.yaml").write_text(
        "base: tiny.yaml\n\nlr_decay_iters: 600_000\nbias: True\nmax-iters: 1e0"
    )
    run("train", "c.yaml")
    saved = Path("out/config.yaml").read_text()
    for line in ("lr_decay_iters: 600000\n", "bias: true\n", "max_iters: 1\n"):
        assert line in saved


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 8)}]\n" for i in range(1, 12)
)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("n_layer: 2\nn_layer: 3", ["c.yaml:2", "n_layer"]),
        ("learning_rate: 0,001", ["c.yaml:1", "0,001"]),
        ("n_layer: [2", ["c.yaml"]),
        ("n_layer = 2", ["c.yaml"]),
        ("base: c.yaml", ["c.yaml", "base"]),
        ("n_layer: 99999999", ["n_layer"]),
        ("dataset: " + "[" * 5000, ["c.yaml"]),
        (BOMB, ["c.yaml"]),
        ("#" * 2_000_000, ["c.yaml", "limit"]),
        (f"a: &a {'x' * 99_000}\ndataset: [{'*a,' * 999}]", ["c.yaml:2", "aliases", "limit"]),
        ("{n_layer: 2},", ["c.yaml:1", "YAML"]),
    ],
    ids=range(11),
)
def test_bad_configs(tiny, text, words):
    Path("c.yaml").write_text(text)
    refused(words, "train", "c.yaml", dataset="text.txt")


def test_near_misses_in_configs_and_data(tiny):
    Path("train_gpt2.py").write_text("batch_size = 12\n")
    refused(["nanoGPT", ".yaml"], "train", "train_gpt2.py")
    Path("old.txt").write_bytes(("plain\n" * 2 + "café\n" * 99).encode("latin-1"))
    refused(["old.txt:3", "UTF-8"], "train", tiny, dataset="old.txt")
    Path("bad.jsonl").write_text('{"text": "a"}\n{"content": "b"}\n')
    refused(["bad.jsonl:2", "text"], "train", tiny, dataset="bad.jsonl")
    run("prepare", "text.txt", tokenizer="char", o="tokens")
    refused(["train.bin", "tokenizer"], "train", tiny, dataset="tokens/train.bin", tokenizer="byte")
    Path("cut.bin").write_bytes(Path("tokens/train.bin").read_bytes()[:-50])
    refused(["cut.bin", "truncated"], "train", tiny, dataset="cut.bin", vocab_size=99)
    Path("new.bin").write_bytes(struct.pack("<3i", 20240520, 2, 0).ljust(1024, b"\0"))
    refused(["new.bin", "version 2"], "train", tiny, dataset="new.bin", vocab_size=99)


@pytest.fixture
def model():
    return Path(shutil.copytree(MODELS / "llama", "model"))


def with_header(header):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + bytes(64)


WEIGHTS = (MODELS / "llama/model.safetensors").read_bytes()
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n"


@pytest.mark.parametrize(
    ("name", "content", "word"),
    [
        ("model.safetensors", LFS, "git lfs"),
        ("model.safetensors", WEIGHTS[:-7], "truncated"),
        ("model.safetensors", b"", "model.safetensors"),
        ("model.safetensors", struct.pack("<Q", 1 << 60) + b"{}", "model.safetensors"),
        (
            "model.safetensors",
            with_header({"w": {"dtype": "F32", "shape": [9], "data_offsets": [0, 4]}}),
            "model.safetensors",
        ),
        (
            "model.safetensors",
            with_header({"w": {"dtype": "F32", "shape": [1 << 62, 4], "data_offsets": [0, 0]}}),
            "model.safetensors",
        ),
        ("pytorch_model.bin", b"PK", "safetensors"),
        ("tiny.gguf", b"GGUF", "tiny.gguf"),
    ],
    ids=range(8),
)
def test_bad_weights(model, name, content, word):
    for file in model.glob("*.safetensors"):
        file.unlink()
    (model / name).write_bytes(content)
    refused(word, "sample", m=model)


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"hidden_act": "relu2"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "longrope", "factor": 2}}, "longrope"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"intermediate_size": 32}, "proj"),
        ({"num_hidden_layers": 3}, "layers.2"),
    ],
)
def test_settings_that_would_change_the_output_are_never_ignored(model, change, word):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | change))
    refused(word, "sample", m=model)


@pytest.mark.parametrize(
    ("name", "make", "words"),
    [
        ("config.json", lambda: b"[" * 100_000, "nested more than 100"),
        ("config.json", lambda: b"[" + b"0," * 8_000_000, "limit of 8000000 values"),
        ("model.safetensors", lambda: struct.pack("<Q", 10**8 + 1) + b"{}", "limit"),
        ("model.safetensors", lambda: with_header(dict.fromkeys(range(500_001))), "500000 tensors"),
    ],
    ids=["nesting", "values", "header", "tensors"],
)
def test_input_past_a_limit_is_refused(model, name, make, words):
    (model / name).write_bytes(make())
    refused([name, words], "sample", m=model)


def test_a_huge_json_file_is_refused_unread(model):
    os.truncate(model / "config.json", 1 << 40)
    refused(["config.json", "limit"], "sample", m=model)


DOUBLE = {"type": "Replace", "pattern": {"String": "a"}, "content": "aa"}
BACKTRACK = {"type": "Split", "pattern": {"Regex": "(a|aa)+[^a]"}, "behavior": "Isolated"}
TEMPLATE = {"type": "TemplateProcessing", "special_tokens": {"a": {"ids": [0] * 99}}}


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"normalizer": {"type": "Sequence", "normalizers": [DOUBLE] * 9}}, "256 times"),
        ({"decoder": {"type": "Sequence", "decoders": [{"type": "Fuse"}] * 17}}, "16 stages"),
        ({"pre_tokenizer": BACKTRACK}, "match limit"),
        (
            {"post_processor": TEMPLATE | {"single": [{"SpecialToken": {"id": "a"}}] * 3}},
            "256 tokens",
        ),
        ({"added_tokens": [{"id": 10**7, "content": "b"}]}, "added_tokens.id"),
    ],
)
def test_a_small_tokenizer_cannot_cost_much(change, word):
    Path("tokenizer.json").write_text(json.dumps({"model": {"vocab": {"a": 0}}} | change))
    refused(word, "tokenize", tokenizer="tokenizer.json", input=b"a" * 99)


def test_the_longest_added_token_wins():
    texts = ["<a", "<a>", "<a>b", "<a>bc>", "<b"]
    added = [{"id": 5 + i, "content": text} for i, text in enumerate(texts)]
    model = {"vocab": {c: i for i, c in enumerate("<>abc")}}
    Path("tokenizer.json").write_text(json.dumps({"model": model, "added_tokens": added}))
    found = row("tokenize", tokenizer="tokenizer.json", input=b"<a>bc<a>c<ab<<a>bc><c")
    assert found["ids"] == [7, 4, 6, 4, 5, 3, 0, 8, 0, 4]


def test_configs_of_transformers_4_mean_the_same():
    model = Path(shutil.copytree(MODELS / "llama3", "model"))
    config = json.loads((model / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    config["torch_dtype"] = config.pop("dtype")
    (model / "config.json").write_text(json.dumps(config))
    old, new = (row("sample", m=m, k=30, seed=1) for m in (model, MODELS / "llama3"))
    assert old == new


@pytest.mark.parametrize("encoding", ["utf-32-le", "utf-32-be"])
def test_utf32_is_not_taken_for_utf16(encoding):
    Path("wide.txt").write_bytes("\ufeffsome text".encode(encoding))
    refused("UTF-32", "prepare", "wide.txt", tokenizer="char", out_dir="tokens")


def test_json_lines_may_hold_pythons_numbers_but_not_be_one_list():
    lines = [{"a": float(word), "text": f'"{word} NaN'} for word in ("nan", "inf", "-inf")]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, lines)))
    tokens = row("prepare", "a.jsonl", tokenizer="byte", out_dir="tokens")["tokens"]
    assert tokens == sum(len(line["text"]) + 1 for line in lines)
    Path("b.jsonl").write_text('{"text": NaN}')
    refused(["b.jsonl:1", "string"], "prepare", "b.jsonl", tokenizer="byte", out_dir="b")
    for indent in (None, 2):
        Path("c.jsonl").write_text(json.dumps(lines, indent=indent))
        refused("JSON Lines", "prepare", "c.jsonl", tokenizer="byte", out_dir="c")


def test_a_pipe_cannot_be_read_twice():
    keys = {"input": b"some text", "out_dir": "tokens"}
    refused("pipe", "prepare", "/dev/stdin", tokenizer="char", **keys)
    assert row("prepare", "/dev/stdin", tokenizer="byte", **keys)["tokens"] == 9


def test_prepare_leaves_no_ids_of_another_tokenizer_beside_its_own(tiny):
    run("prepare", "text.txt", tokenizer="char", out_dir="tokens")
    shutil.copy("tokens/train.bin", "tokens/val.bin")
    run("prepare", "text.txt", "--overwrite", tokenizer="char", out_dir="tokens")
    refused("val.bin", "prepare", "text.txt", "--overwrite", tokenizer="byte", out_dir="tokens")


def test_every_command_places_an_unknown_character(tiny):
    run("train", tiny, max_iters=1)
    refused("character 5", "tokenize", "-m", "out", "-p", "the Z")
    Path("tasks.jsonl").write_text('{"text": "the cat"}\n{"text": "the Z"}')
    refused("tasks.jsonl:2", "eval", "-m", "out", task="lambada", data="tasks.jsonl")


@pytest.mark.parametrize("key", ["dataset", "out_dir", "init_from", "tokenizer"])
def test_a_path_that_cannot_exist_is_bad_input(tiny, key):
    Path("loop").symlink_to("loop")
    refused("too long", "train", tiny, **{key: "./" + "x" * 300})
    refused("symbolic links", "train", tiny, **{key: "./loop"})


def test_a_list_of_datasets_may_be_longer_than_a_path(tiny):
    run("train", tiny, dataset=",".join(["text.txt"] * 40), max_iters=1)


def test_libraries_in_the_current_folder_are_not_loaded(tiny):
    for name in ("libstdc++.so.6", "libm.so.6", "libc.so.6"):
        Path(name).write_text("not a library")
    run("train", tiny, max_iters=1)
    run("info")


def test_invalid_utf8_is_replaced_as_python_replaces_it():
    edges = [
        0x41,
        0x80,
        0x8F,
        0x90,
        0x9F,
        0xA0,
        0xBF,
        0xC0,
        0xC2,
        0xE0,
        0xE1,
        0xED,
        0xF0,
        0xF4,
        0xF5,
    ]
    data = bytes(random.Random(0).choices(edges, k=5000))
    Path("ids").write_text(" ".join(map(str, data)))
    Path("ids.yaml").write_text(
        "{n_layer: 1, n_head: 1, n_embd: 8, block_size: 5000, batch_size: 1}"
    )
    Path("bytes").write_bytes(data * 2)
    keys = {"tokenizer": "byte", "dataset": "bytes", "val_fraction": 0, "eval_interval": 0}
    run("train", "ids.yaml", max_iters=0, checkpoint_interval=1, **keys)
    expected = data.decode(errors="replace")
    assert row("tokenize", "--decode", m="byte", f="ids")["text"] == expected
    assert (
        run("sample", "--pre-tokenized", m="out/ids", f="ids", k=0).stdout.decode()
        == expected + "\n"
    )


def test_ids_beside_another_tokenizer_get_a_warning(tiny):
    run("prepare", "text.txt", tokenizer="char", o="tokens")
    Path("tokens/train.bin").write_bytes(bytes(2000))
    Path("tokens/val.bin").write_bytes(bytes(200))
    keys = {"dataset": "tokens", "max_iters": 0, "overwrite": True}
    assert "misread" in run("train", tiny, tokenizer="byte", **keys).err
    assert "misread" not in run("train", tiny, **keys).err
