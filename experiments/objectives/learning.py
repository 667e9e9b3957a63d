"""What the three scripts here share: their options, a run, and its verdict."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
BACKSPOOL = os.environ.get("BACKSPOOL", str(ROOT / "build/backspool"))
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def parser_for(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, epilog="Any other --key=value goes to train.", allow_abbrev=False
    )
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--out", type=Path, default=Path("out") / name)
    return parser


def write_records(file: Path, records: Iterable[dict[str, Any]]) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def train(
    args: argparse.Namespace, overrides: list[str], metric: str, **keys: object
) -> list[float]:
    """Returns the metric at each evaluation. The same call resumes an interrupted run."""
    run = args.out / "run"
    keys |= {"init_from": args.model, "out_dir": run, "resume": "auto"}
    words = [BACKSPOOL, "train", *(f"--{key}={value}" for key, value in keys.items()), *overrides]
    if status := subprocess.run(words, check=False).returncode:
        sys.exit(status)
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    values = [row[metric] for row in rows if metric in row]
    print(f"{metric} went from {values[0]:.3f} to {values[-1]:.3f}; see {run / 'loss.svg'}")
    return values


def conclude(is_met: bool, goal: str) -> None:
    print(f"The goal, {goal}, is {'met' if is_met else 'missed'}.")
    sys.exit(0 if is_met else 1)
