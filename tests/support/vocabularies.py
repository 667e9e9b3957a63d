"""Published vocabularies as `tokenizers` has them, and texts to try a tokenizer on."""

import shutil

import pytest
from program import row, shared

hf = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
sentencepiece = pytest.importorskip("sentencepiece")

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


def encode(folder, text):
    return row("tokenize", "--no-special", m=folder, input=text.encode())["ids"]


def encode_each(folder, texts, end):
    """Many texts through one start of the program."""
    each = [[]]
    for token in encode(folder, END.join(texts)):
        each.append([]) if token == end else each[-1].append(token)
    return each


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
