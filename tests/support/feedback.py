"""Small chat models, pairs and prompts, for the objectives."""

import json
import random
import shlex
import sys
from pathlib import Path

from program import run

# A reply's length varies, so nearly every group has something to learn.
BY_LENGTH = "import json, sys\nfor line in sys.stdin: print(len(json.loads(line)['completion']))"


def python_command(code):
    return shlex.join([sys.executable, "-c", code])


def write_records(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def read_records(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def sums(count):
    return [{"prompt": f"{n % 4} + {'1' * (1 + n // 4)}", "answer": n % 3} for n in range(count)]


def pairs(count):
    return [
        {"prompt": record["prompt"], "chosen": f"so {n}, yes", "rejected": "so no" + "!" * (n % 5)}
        for n, record in enumerate(sums(count))
    ]


def make_talkers(folder):
    """A student, and a teacher of another shape. Each ends a short reply with a digit."""
    dice = random.Random(0)
    chats = [
        {"prompt": record["prompt"], "completion": "so " * dice.randrange(3) + dice.choice("012")}
        for record in sums(16) * 8
    ]
    keys = {"dataset": write_records(folder / "chats.jsonl", chats), "tokenizer": "byte"}
    keys |= {"chat_template": "chatml", "block_size": 96, "batch_size": 4, "max_iters": 100}
    keys |= {"learning_rate": 1e-2, "eval_interval": 0, "device": "cpu", "threads": 1, "n_head": 2}
    shapes = {
        "student": {"model": "qwen3", "n_layer": 2, "n_embd": 32, "n_kv_head": 1},
        "teacher": {"model": "llama", "n_layer": 1, "n_embd": 64, "vocab_size": 330},
    }
    for name, shape in shapes.items():
        run("train", out_dir=folder / f"{name}_run", **keys, **shape)
        run("export", m=folder / f"{name}_run/last", o=folder / name)
    return folder / "student", folder / "teacher"
