"""Runs Backspool and PyTorch in turn on each workload, and writes a table and a chart."""

import argparse
import statistics
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from harness import Figures, bench, figures_of, new_figure, save_figure, write_table

JOBS = {
    "cuda": ["gpt2-124m", "llama-1b", "llama-135m", "sweep", "char", "infer"],
    "cpu": ["char-cpu", "gpt2-124m-cpu", "infer"],
}


def measure(name: str, options: argparse.Namespace) -> list[Figures]:
    job, workload = ("infer", "llama-1b") if name == "infer" else ("train", name)
    peer = [sys.executable, Path(__file__).with_name("pytorch_peer.py"), job, workload]
    peer += [f"--autocast={int(options.bfloat16)}"]
    dtype = "bfloat16" if options.bfloat16 and job == "train" else "auto"
    ours, theirs = [], []
    for _ in range(options.turns):
        ours.append(bench(job, workload, device=options.device, dtype=dtype))
        theirs.append(figures_of(*peer, device=options.device, autotune=int(options.autotune)))
    rows = []
    for key in (key for key in theirs[0] if key.endswith("tokens_per_s")):
        speeds = [statistics.median(turn[key] for turn in side) for side in (ours, theirs)]
        row = {"Workload": f"{key.removesuffix('tokens_per_s').rstrip('_') or job} {workload}"}
        rows.append(
            row | {"Backspool": speeds[0], "PyTorch": speeds[1], "Ratio": speeds[0] / speeds[1]}
        )
        if "peak_gib" in theirs[0]:
            rows[-1] |= {"Backspool GiB": ours[0]["peak_gib"], "PyTorch GiB": theirs[0]["peak_gib"]}
    return rows


def draw(rows: list[Figures], file: Path) -> None:
    figure, (axis,) = new_figure(1, 0.9 + 0.35 * len(rows))
    bars = axis.barh([row["Workload"] for row in rows], [row["Ratio"] for row in rows])
    axis.bar_label(bars, fmt="%.2f×", padding=3)
    axis.axvline(1, color="black", linewidth=1)
    axis.invert_yaxis()
    axis.set_xlabel("Backspool's tokens/s over PyTorch's")
    save_figure(figure, file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help="training workloads, or infer [all for the device]")
    parser.add_argument("--device", choices=JOBS, default="cpu")
    parser.add_argument("--turns", type=int, default=1, help="the median of this many counts")
    parser.add_argument("--autotune", action="store_true", help="let PyTorch tune for minutes")
    parser.add_argument("--bfloat16", action="store_true", help="train in it on a CPU too")
    parser.add_argument("--out", type=Path, default=Path("out/benchmarks"))
    options = parser.parse_args()
    rows = []
    for name in options.jobs or JOBS[options.device]:
        rows += measure(name, options)
        write_table(options.out / f"{options.device}.md", rows)
    draw(rows, options.out / f"{options.device}.svg")


if __name__ == "__main__":
    main()
