"""Tokenizers and token files for the tests of data."""

import json
import struct
from pathlib import Path

from program import ROOT, run

# Single characters, with <s> (1) before a text and </s> (2) for EOS.
WITH_BOS = ROOT / "tests/fixtures/with_bos"


def ids_of(text):
    """Under WITH_BOS, with nothing added."""
    vocab = json.loads((WITH_BOS / "tokenizer.json").read_text())["model"]["vocab"]
    return [vocab[character] for character in text]


def stored_ids(file):
    data = Path(file).read_bytes()[1024:]
    return list(struct.unpack(f"<{len(data) // 2}H", data))


def prepared(*inputs, tokenizer="byte", **keys):
    run("prepare", *inputs, "--overwrite", tokenizer=tokenizer, o="prepared", **keys)
    return stored_ids("prepared/train.bin")


def read_back(*inputs, **keys):
    """The documents, each followed by a newline, as the `byte` tokenizer gets them."""
    return bytes(prepared(*inputs, **keys)).decode()


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return name
