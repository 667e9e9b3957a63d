"""Tokenizers, against public vectors and against Hugging Face's `tokenizers`."""

import array
import json
import random
import shutil
from pathlib import Path

import pytest
from program import row, run, shared

hf = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
sentencepiece = pytest.importorskip("sentencepiece")

VECTORS = {"gpt2": "gpt-2", "llama2": "llama-spm", "llama3": "llama-bpe", "qwen2.5": "qwen2"}
END = "<|end|>"


def convert(name, folder):
    source = shared(f"tokenizers/{name}")
    if name == "gpt2":
        shutil.copy(source / "gpt2_vocab.json", folder / "vocab.json")
        shutil.copy(source / "gpt2_merges.txt", folder / "merges.txt")
        return hf.GPT2Tokenizer.from_pretrained(folder).backend_tokenizer
    if name == "qwen2.5":
        return hf.Qwen2Tokenizer.from_pretrained(source).backend_tokenizer
    if name == "llama3":
        from transformers.convert_slow_tokenizer import TikTokenConverter

        return TikTokenConverter(str(source / "tokenizer.model")).converted()
    # Like Llama 2's published file: merges rank by score, and the normaliser marks spaces.
    pieces = sentencepiece.SentencePieceProcessor(str(source / "tokenizer.model"))
    ids = {pieces.id_to_piece(i): i for i in range(len(pieces))}
    ranked = sorted(ids, key=lambda piece: -pieces.get_score(ids[piece]))
    halves = [(piece[:cut], piece[cut:]) for piece in ranked for cut in range(1, len(piece))]
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    tokenizer = hf.LlamaTokenizer.from_pretrained(source).backend_tokenizer
    tokenizer.model = tokenizers.models.BPE(ids, merges, byte_fallback=True)
    marks = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    tokenizer.normalizer, tokenizer.pre_tokenizer = tokenizers.normalizers.Sequence(marks), None
    return tokenizer


@pytest.fixture(scope="module", params=VECTORS)
def vocabulary(request, tmp_path_factory):
    """Its name, the reference, and a folder that holds it with END as its last token and EOS."""
    tokenizer = convert(request.param, tmp_path_factory.mktemp("source"))
    tokenizer.add_special_tokens([END])
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))
    return request.param, tokenizer, folder


def encode(folder, text):
    return row("tokenize", "--no-special", m=folder, input=text.encode())["ids"]


def encode_each(folder, texts, end):
    """Many texts through one start of the program."""
    each = [[]]
    for token in encode(folder, END.join(texts)):
        each.append([]) if token == end else each[-1].append(token)
    return each


def test_public_vectors(vocabulary):
    name, tokenizer, folder = vocabulary
    stem = shared(f"tokenizer_vectors/ggml-vocab-{VECTORS[name]}.gguf")
    texts = Path(f"{stem}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [
        list(map(int, line.split())) for line in Path(f"{stem}.out").read_text().splitlines()
    ]
    assert len(texts) > 40
    assert encode_each(folder, texts, tokenizer.token_to_id(END)) == expected


RANGES = [
    *[(0x20, 0x7E)] * 4, (0x1, 0x1F), (0xA0, 0x24F), (0x300, 0x36F), (0x370, 0x52F), (0x600, 0x6FF),
    (0x900, 0x97F), (0x1100, 0x11FF), (0x2000, 0x218B), (0x3040, 0x30FF), (0x4E00, 0x9FEF),
    (0xAC00, 0xD7A3), (0xFF01, 0xFFEE), (0x1D400, 0x1D7FF), (0x1F300, 0x1F64F),
]  # fmt: skip
PIECES = [
    " ",
    "  ",
    "\n",
    "\r\n",
    "\n\n ",
    "\t",
    "'s",
    "'LL",
    "’",
    "1234567",
    " the",
    "\u3000",
    "▁",
]


def random_text(generator):
    parts = []
    for _ in range(generator.randrange(12)):
        low, high = generator.choice(RANGES)
        parts += [chr(generator.randint(low, high)) for _ in range(generator.randrange(6))]
        parts += generator.sample(PIECES, generator.randrange(3))
    return "".join(parts)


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
