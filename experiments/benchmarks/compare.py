"""Runs Backspool and PyTorch in turn on each workload, and records the figures."""

import argparse
import os
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import measurements

sys.path.append(str(Path(__file__).parents[1]))
from harness import BACKSPOOL, Figures, figures_of


class Case(NamedTuple):
    ours: str  # The arguments of `bench`.
    theirs: str | None  # Those of pytorch_peer.py.
    works: dict[str, str]  # What each figure is called in the docs.


def train(workload: str, label: str = "", ours: str = "", theirs: str | None = "") -> Case:
    peer = None if theirs is None else f"train {workload} {theirs}"
    return Case(f"train {workload} {ours}", peer, {"tokens_per_s": f"Train `{workload}`{label}"})


def decode(job: str, workload: str, label: str, ours: str = "") -> Case:
    works = {"decode_tokens_per_s": f"Decode `{workload}`{label}"}
    return Case(f"{job} {workload} {ours}", None, works)


INFER = Case(
    "infer llama-1b",
    "infer llama-1b",
    {"prefill_tokens_per_s": "Prefill `llama-1b`", "decode_tokens_per_s": "Decode `llama-1b`"},
)
CASES = {
    "cuda": {
        **{name: train(name) for name in ("gpt2-124m", "llama-1b", "llama-135m", "sweep", "char")},
        "float8": train("llama-1b", " in FP8", "--dtype=float8", "--float8=1"),
        "float8-gpt2": train("gpt2-124m", " in FP8", "--dtype=float8", None),
        "lora": train("llama-1b", " with LoRA", "--lora_rank=16", None),
        "offload": train("llama-1b", " with Adam on the host", "--offload=host", None),
        "infer": INFER,
        "serve-64": decode("serve", "llama-1b", ", 64 sequences", "--clients=64"),
        "serve-256": decode("serve", "llama-1b", ", 256 sequences", "--clients=256"),
        "8b": decode("infer", "llama-8b", ""),
        "8b-q8_0": decode("infer", "llama-8b", " from `q8_0`", "--weights=q8_0"),
        "8b-q4_0": decode("infer", "llama-8b", " from `q4_0`", "--weights=q4_0"),
        "8b-serve": decode(
            "serve", "llama-8b", ", 128 sequences", "--clients=128 --prompt_tokens=1000 --rounds=1"
        ),
    },
    "cpu": {
        **{name: train(name) for name in ("char-cpu", "gpt2-124m-cpu")},
        "bfloat16": train("gpt2-124m-cpu", " in bfloat16", "--dtype=bfloat16", "--autocast=1"),
        "infer": INFER,
    },
}


def measure(case: Case, options: argparse.Namespace) -> list[Figures]:
    peer = [sys.executable, Path(__file__).with_name("pytorch_peer.py")]
    ours, theirs = [], []
    for _ in range(options.turns):
        ours.append(
            figures_of(BACKSPOOL, "bench", *case.ours.split(), "--json", device=options.device)
        )
        if case.theirs and not options.alone:
            keys = {"device": options.device, "autotune": int(options.autotune)}
            theirs.append(figures_of(*peer, *case.theirs.split(), **keys))
    rows = []
    for key, work in case.works.items():
        row: Figures = {"work": work, "ours": statistics.median(turn[key] for turn in ours)}
        if theirs:
            row |= {"peer": "PyTorch", "version": theirs[0]["torch"].split("+")[0]}
            row |= {"theirs": statistics.median(turn[key] for turn in theirs)}
        for name, turns in (("our_gib", ours), ("their_gib", theirs)):
            if options.device != "cpu" and turns and "peak_gib" in turns[0]:
                row[name] = turns[0]["peak_gib"]
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = "; ".join(f"{device}: {', '.join(cases)}" for device, cases in CASES.items())
    parser.add_argument("cases", nargs="*", help=f"[all for the device] {names}")
    parser.add_argument("--device", choices=CASES, default="cpu")
    parser.add_argument("--turns", type=int, default=1, help="the median of this many counts")
    parser.add_argument("--autotune", action="store_true", help="let PyTorch tune for minutes")
    parser.add_argument("--alone", action="store_true", help="keep PyTorch's recorded figures")
    measurements.add_options(parser)
    options = parser.parse_args()
    cases = CASES[options.device]
    for name in set(options.cases) - set(cases):
        parser.error(f"{options.device} has no case called {name}")
    threads = int(os.environ.get("OMP_NUM_THREADS", len(os.sched_getaffinity(0))))
    for name in options.cases or cases:
        measurements.record(measure(cases[name], options), options.device, threads, options)


if __name__ == "__main__":
    main()
