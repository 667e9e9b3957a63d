"""Trains GPT-2 124M in bfloat16 on a GPU, here and in transformers under autocast, and compares.

Both start from the same weights and see the same batches. Exits with 1 if any 20-step mean of the
losses differs by more than 1%.

The last column is a control: how far Backspool moves from itself when its learning rate changes by
one part in 10,000. At a rate too high for so small a batch, such as 6e-4, that alone nears 1%, and
the comparison says nothing about arithmetic.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

sys.path.append(str(Path(__file__).parents[1]))
from harness import BACKSPOOL

STEPS, BATCH, LENGTH = 200, 4, 1024


def random_bits(key: int, index: int) -> int:
    x = (key + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def window_start(tokens: int, sequence: int) -> int:
    """What framework/data/sampler.cpp picks, with the default seed."""
    key = random_bits(1337, len("batches"))
    for letter in b"batches":
        key = random_bits(key, letter)
    windows = tokens // LENGTH - 1
    key, index = random_bits(key, sequence // windows), sequence % windows
    half = 1 << (windows.bit_length() + 1) // 2
    while True:
        for turn in range(6):
            high, low = divmod(index, half)
            index = low * half + (high ^ random_bits(random_bits(key, turn), low)) % half
        if index < windows:
            return key % (tokens - windows * LENGTH) + index * LENGTH


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tokens", type=Path, help="GPT-2 tokens, as `backspool prepare` writes them"
    )
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    options = parser.parse_args()
    tokens = options.tokens.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        start, config = Path(scratch, "start"), Path(scratch, "run.yaml")
        torch.manual_seed(0)
        no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**no_dropout))
        model.save_pretrained(start)
        keys = {"init_from": str(start), "dataset": str(tokens), "out_dir": f"{scratch}/out"}
        keys |= {"device": "cuda", "val_fraction": "0", "eval_interval": "0", "log_interval": "1"}
        config.write_text(json.dumps(keys | {"max_iters": STEPS, "batch_size": BATCH}))
        command = [BACKSPOOL, "train", str(config), "--json", "--warmup_iters=100", "--overwrite"]
        ours, nudged = (
            list(
                map(
                    json.loads,
                    subprocess.check_output([*command, f"--learning_rate={rate}"]).splitlines(),
                )
            )
            for rate in (options.learning_rate, options.learning_rate * 1.0001)
        )

    ids = torch.frombuffer(bytearray(tokens.read_bytes()[1024:]), dtype=torch.uint16).long().cuda()
    weights = list(model.cuda().train().parameters())
    groups = [
        {"params": [w for w in weights if (w.dim() > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    adamw = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    theirs = []
    for step, report in enumerate(ours):
        starts = [window_start(len(ids), step * BATCH + i) for i in range(BATCH)]
        batch = torch.stack([ids[first : first + LENGTH + 1] for first in starts])
        with torch.autocast("cuda", torch.bfloat16):
            logits = model(batch[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(
            logits.float().flatten(0, 1), batch[:, 1:].flatten()
        )
        adamw.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        for group in adamw.param_groups:
            group["lr"] = report["lr"]
        adamw.step()
        theirs.append(loss.item())

    gaps = []
    for first in range(0, STEPS, 20):
        here = statistics.mean(report["loss"] for report in ours[first : first + 20])
        there = statistics.mean(theirs[first : first + 20])
        control = statistics.mean(report["loss"] for report in nudged[first : first + 20])
        gaps.append(abs(here / there - 1))
        print(
            f"from step {first:3}: Backspool {here:.4f}, transformers {there:.4f}, {gaps[-1]:.2%}"
            f", control {abs(control / here - 1):.2%}"
        )
    sys.exit(max(gaps) > 0.01)


if __name__ == "__main__":
    main()
