"""Tokenizers, against public vectors and against Hugging Face's `tokenizers`."""

import array
import json
import random
from pathlib import Path

import pytest
from program import row, run, shared
from vocabularies import END, convert, encode, encode_each, random_text

hf = pytest.importorskip("transformers")

VECTORS = {"gpt2": "gpt-2", "llama2": "llama-spm", "llama3": "llama-bpe", "qwen2.5": "qwen2"}


@pytest.fixture(scope="module", params=VECTORS)
def vocabulary(request, tmp_path_factory):
    """Its name, the reference, and a folder that holds it with END as its last token and EOS."""
    tokenizer = convert(request.param, tmp_path_factory.mktemp("source"))
    tokenizer.add_special_tokens([END])
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))
    return request.param, tokenizer, folder


def test_public_vectors(vocabulary):
    name, tokenizer, folder = vocabulary
    stem = shared(f"tokenizer_vectors/ggml-vocab-{VECTORS[name]}.gguf")
    texts = Path(f"{stem}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [
        list(map(int, line.split())) for line in Path(f"{stem}.out").read_text().splitlines()
    ]
    assert len(texts) > 40
    assert encode_each(folder, texts, tokenizer.token_to_id(END)) == expected


def test_random_unicode(vocabulary):
    _, tokenizer, folder = vocabulary
    generator = random.Random(0)
    texts = [random_text(generator) for _ in range(5000)]
    each = encode_each(folder, texts, tokenizer.token_to_id(END))
    for text, ids in zip(texts, each, strict=True):
        assert ids == tokenizer.encode(text, add_special_tokens=False).ids, ascii(text)
    ids = [token for ids in each for token in ids]
    decoded = row("tokenize", "--decode", m=folder, input=" ".join(map(str, ids)).encode())
    assert decoded["text"] == tokenizer.decode(ids, skip_special_tokens=False)


def tokens_in(file):
    content = Path(file).read_bytes()
    is_wide = int.from_bytes(content[:4], "little") == 20240801
    return array.array("I" if is_wide else "H", content[1024:]).tolist()


def test_prepare_cuts_a_long_text_without_changing_a_token(vocabulary):
    _, tokenizer, folder = vocabulary
    text = shared("text/wikitext2_valid.txt")
    Path("two.jsonl").write_text('{"text": "One."}\n{"text": " Two"}')
    run("prepare", text, "two.jsonl", tokenizer=folder, o="tokens")
    parts = [text.read_text() + END, "One." + END, " Two" + END]
    expected = [t for part in parts for t in tokenizer.encode(part, add_special_tokens=False).ids]
    assert tokens_in("tokens/train.bin") == expected


def test_hostile_text_comes_back_whole(vocabulary):
    name, _, folder = vocabulary
    generator = random.Random(1)
    line = bytes(generator.choices(b"ab", k=2_000_000))
    for text in (line, b"x" + b" " * 300_000 + b"y", b"ok \xff\xc3 \xe2\x82 end"):
        ids = run("tokenize", "--no-special", m=folder, input=text).stdout
        assert run("tokenize", "--decode", m=folder, input=ids).stdout == text + b"\n", name


def test_vocab_and_merges_files():
    Path("older").mkdir()
    tokenizer = convert("gpt2", Path("older"))
    text = "It's 1999!<|endoftext|>  Ünïcode"
    assert encode("older", text) == tokenizer.encode(text).ids


def test_the_metaspace_form_and_a_bos_template():
    reference = hf.LlamaTokenizer.from_pretrained(shared("tokenizers/llama2"), add_bos_token=True)
    reference.save_pretrained("saved")
    for text in ("Hello world", " leading", "a</s>b <s> c", "\n\n日本語"):
        assert row("tokenize", m="saved", p=text)["ids"] == reference(text)["input_ids"]
