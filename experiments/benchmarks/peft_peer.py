#!/usr/bin/env python3
"""Compares LoRA here with transformers and peft, on a CPU in float32.

speed MODEL   times updates of both on random rows of one shape
loss FILE     fine-tunes with configs/finetune_chat.yaml on the first rows of GSM8K's train.jsonl
"""

import argparse
import json
import math
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as hf

sys.path.append(str(Path(__file__).parents[1]))
from harness import BACKSPOOL, ROOT, bench, figures_of, write_table

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
Example = tuple[list[int], int]  # Its ids, and how many of them come before the reply.


class Peer:
    def __init__(self, base: Any) -> None:
        config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        self.model = peft.get_peft_model(base, config).train()
        self.trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, 1e-3, (0.9, 0.95), weight_decay=0)

    def step(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.trained, 1)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def summed_loss(self, example: Example) -> torch.Tensor:
        ids, first = torch.tensor(example[0]), example[1]
        logits = self.model(ids[None, :-1], use_cache=False, logits_to_keep=len(ids) - first).logits
        return torch.nn.functional.cross_entropy(logits[0], ids[first:], reduction="sum")


def compare_speed(model: str, out: Path) -> None:
    config = hf.AutoConfig.from_pretrained(model, use_cache=False)
    peer = Peer(hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32))
    ids = torch.randint(config.vocab_size, (2, 512))
    rates = []
    for _ in range(4):
        start = time.perf_counter()
        peer.model(input_ids=ids, labels=ids).loss.backward()
        peer.step()
        rates.append(ids.numel() / (time.perf_counter() - start))
    theirs = statistics.median(rates[1:])
    keys: dict[str, Any] = {
        "lora_rank": 16,
        "batch_size": 2,
        "block_size": 512,
        "device": "cpu",
        "rounds": 3,
    }
    ours = bench("train", model, **keys)["tokens_per_s"]
    write_table(out / "speed.md", [{"Backspool": ours, "peft": theirs, "ratio": ours / theirs}])


def example_of(tokenizer: Any, line: str) -> Example:
    record = json.loads(line)
    chat = [{"role": "user", "content": record["question"]}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    whole = prompt + record["answer"] + tokenizer.eos_token
    return tokenizer.encode(whole), len(tokenizer.encode(prompt))


def counted(examples: list[Example]) -> int:
    return sum(len(ids) - first for ids, first in examples)


def train_peer(examples: list[Example], rates: list[float]) -> Peer:
    """In as many updates as there are rates, with each conversation alone and no padding."""
    torch.manual_seed(0)
    random.Random(0).shuffle(examples)
    peer = Peer(hf.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32))
    for update, rate in enumerate(rates):
        batch = examples[update :: len(rates)]
        for example in batch:
            (peer.summed_loss(example) / counted(batch)).backward()
        peer.optimizer.param_groups[0]["lr"] = rate
        peer.step()
    return peer


def compare_loss(file: Path, rows: int, out: Path) -> None:
    lines = file.read_text().splitlines(keepends=True)[: math.ceil(1.2 * rows)]
    train, held_out, run = out / "train.jsonl", out / "held_out.jsonl", out / "run"
    train.write_text("".join(lines[:rows]))
    held_out.write_text("".join(lines[rows:]))
    keys = [f"--dataset={train}", f"--val_dataset={held_out}", f"--out_dir={run}", "--overwrite"]
    config = ROOT / "configs/finetune_chat.yaml"
    command = [BACKSPOOL, "train", str(config), *keys, "--device=cpu", "--log_interval=1"]
    subprocess.run(command, stdout=sys.stderr, check=True)
    ours = figures_of(BACKSPOOL, "eval", "--json", m=run / "last", device="cpu")
    log = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())

    tokenizer = hf.AutoTokenizer.from_pretrained(BASE)
    examples = [example_of(tokenizer, line) for line in lines]
    peer = train_peer(examples[:rows], [line["lr"] for line in log if "lr" in line])
    with torch.no_grad():
        total = sum(peer.summed_loss(example).item() for example in examples[rows:])
    tokens = counted(examples[rows:])
    table = [
        {"trained by": "Backspool", "loss": f"{ours['loss']:.4f}", "tokens": ours["tokens"]},
        {"trained by": "peft", "loss": f"{total / tokens:.4f}", "tokens": tokens},
    ]
    write_table(out / "loss.md", table)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=["speed", "loss"])
    parser.add_argument("source", help="a folder with a config.json, or the data")
    parser.add_argument("--rows", type=int, default=200, help="a fifth as many more are held out")
    parser.add_argument("--out", type=Path, default=Path("out/peft"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    if args.part == "speed":
        compare_speed(args.source, args.out)
    else:
        compare_loss(Path(args.source), args.rows, args.out)


if __name__ == "__main__":
    main()
