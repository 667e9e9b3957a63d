"""Compares `tokenizer: bpe` with Hugging Face's trainer: time, memory and compression."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

sys.path.append(str(Path(__file__).parents[1]))
from harness import BACKSPOOL, Figures, write_table


def documents(file: Path) -> Iterator[str]:
    with file.open() as lines:
        yield from (json.loads(line)["text"] for line in lines)


def learn_theirs(file: Path, size: int, folder: Path) -> None:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    began = time.perf_counter()
    tokenizer.train_from_iterator(documents(file), trainer)
    print(f"learnt in {time.perf_counter() - began:.2f} s", file=sys.stderr)
    tokenizer.save(str(folder / "tokenizer.json"))


def cost_of(*command: object) -> Figures:
    """The CPU time and the memory are the whole command's, and `prepare` also encodes the text."""
    words = list(map(str, command))
    process = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    said = process.stderr.read() if process.stderr else ""
    _, status, usage = os.wait4(process.pid, 0)
    learnt = re.search(r"learnt .*in ([\d.]+) s", said)
    if status != 0 or not learnt:
        sys.exit(said)
    return {
        "Seconds to learn": float(learnt[1]),
        "CPU seconds": usage.ru_utime + usage.ru_stime,
        "Peak MiB": usage.ru_maxrss / 1024,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="JSON Lines with `text`")
    parser.add_argument("held_out", type=Path, help="the same, to measure compression on")
    parser.add_argument("--vocab-size", type=int, default=16384)
    parser.add_argument("--out", type=Path, default=Path("out/benchmarks"))
    parser.add_argument("--peer", type=Path, help="only learn Hugging Face's, into this folder")
    options = parser.parse_args()
    if options.peer:
        return learn_theirs(options.train, options.vocab_size, options.peer)

    size = f"--vocab-size={options.vocab_size}"
    ours = [BACKSPOOL, "prepare", "--tokenizer=bpe", size]
    commands = {
        "Hugging Face": [sys.executable, __file__, options.train, options.held_out, size, "--peer"],
        "Backspool": [*ours, options.train, "-o"],
        "Backspool, the text ten times": [*ours, *[options.train] * 10, "-o"],
    }
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: tempfile.mkdtemp(dir=scratch) for name in commands}
        # A child's peak memory starts at its parent's, so the tokenizers are loaded afterwards.
        rows = [{"Learner": name} | cost_of(*commands[name], folders[name]) for name in commands]
        for row in rows:
            tokenizer = Tokenizer.from_file(f"{folders[row['Learner']]}/tokenizer.json")
            tokens = sum(len(tokenizer.encode(text)) for text in documents(options.held_out))
            row["Held-out tokens"] = f"{tokens:,}"
    write_table(options.out / "learn_bpe.md", rows)


if __name__ == "__main__":
    main()
