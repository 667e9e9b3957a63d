#!/usr/bin/env python3
"""Times the modern recipe and AdamW to the same loss, and plots loss against time.

Run it where there is a corpus/ with train.bin, val.bin and tokenizer.json.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from harness import BACKSPOOL, Figures, figures_of, new_figure, save_figure, write_table

SMOOTHING = 8  # Logged updates in a point of a curve.


def race(recipe: str, seed: int, out: Path) -> tuple[Figures, list[tuple[float, float]]]:
    """A run's figures, and its training loss against the seconds of the whole command."""
    folder = out / f"{recipe}{seed}"
    config = Path(__file__).with_name(f"{recipe}.yaml")
    command = [BACKSPOOL, "train", str(config), f"--seed={seed}", f"--out_dir={folder}"]
    start = time.perf_counter()
    subprocess.run([*command, "--overwrite"], stdout=subprocess.DEVNULL, check=True)
    seconds = time.perf_counter() - start
    scores = figures_of(BACKSPOOL, "eval", "--json", m=folder, data="corpus/val.bin", context=1024)
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    updates = json.loads((folder / "last/trainer.json").read_text())["step"]
    runs = [lines[i : i + SMOOTHING] for i in range(0, len(lines), SMOOTHING)]
    curve = [
        (seconds * run[-1]["iter"] / updates, statistics.mean(line["loss"] for line in run))
        for run in runs
    ]
    row = {"recipe": recipe, "seed": seed, "updates": updates, "seconds": seconds}
    return row | {"validation loss": f"{scores['loss']:.4f}"}, curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="of the modern recipe")
    parser.add_argument("--out", type=Path, default=Path("out/race"))
    args = parser.parse_args()
    runs = [race("modern", seed, args.out) for seed in range(1, args.seeds + 1)]
    runs.append(race("adamw", 1, args.out))
    write_table(args.out / "race.md", [row for row, _ in runs])
    figure, (axis,) = new_figure(1)
    for (row, curve), name in [(runs[0], "The modern recipe"), (runs[-1], "Llama with AdamW")]:
        label = f"{name}: {row['validation loss']} held out, in {row['seconds']:.1f} s"
        axis.plot(*zip(*curve, strict=True), label=label)
    axis.set(xlabel="Seconds", ylabel="Training loss", xlim=(0, None), ylim=(1.5, 5))
    axis.legend(frameon=False)
    save_figure(figure, args.out / "time_to_loss.svg")


if __name__ == "__main__":
    main()
