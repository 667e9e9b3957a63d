"""Measures how speed grows with threads and ranks, and writes a table and plots.

The workloads are a long prompt (prefill), many generated tokens (decode), and training. Ranks split
each layer in the first two, and the data in the last. Speed-up is over the first layout.
"""

import argparse
import os
import shlex
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from harness import Figures, bench, plot_panels, write_table


def speeds(ranks: int, threads: int, options: argparse.Namespace) -> dict[str, float]:
    launcher = (
        shlex.split(options.launcher.format(ranks=ranks, threads=threads)) if ranks > 1 else []
    )
    common = {"device": "cpu", "threads": threads, "rounds": options.rounds}
    sizes = {"prompt_tokens": options.prompt_tokens, "new_tokens": options.new_tokens}
    inference = bench("infer", options.infer, launcher, **common, **sizes)
    return {
        "prefill": inference["prefill_tokens_per_s"],
        "decode": inference["decode_tokens_per_s"],
        "train": bench("train", options.train, launcher, **common)["tokens_per_s"],
    }


def main() -> None:
    cores = len(os.sched_getaffinity(0))
    powers = [1 << i for i in range(cores.bit_length())]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=powers, help="for each rank")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1])
    parser.add_argument(
        "--cores", type=int, default=cores, help="layouts that need more are left out"
    )
    parser.add_argument("--launcher", default="mpirun -n {ranks} --bind-to none")
    parser.add_argument("--infer", default="llama-1b", help="a workload of `backspool bench`")
    parser.add_argument("--train", default="gpt2-124m-cpu")
    parser.add_argument("--prompt-tokens", type=int, default=1024)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("out/scaling"))
    options = parser.parse_args()

    layouts = [(r, t) for r in options.ranks for t in options.threads if r * t <= options.cores]
    measured = {layout: speeds(*layout, options) for layout in layouts}
    least = layouts[0][0] * layouts[0][1]
    rows: list[Figures] = []
    for workload, first in measured[layouts[0]].items():
        for (ranks, threads), speed in measured.items():
            gain = speed[workload] / first
            rows.append(
                {
                    "Workload": workload,
                    "Ranks": ranks,
                    "Threads": threads,
                    "Tokens/s": speed[workload],
                    "Speed-up": gain,
                    "Efficiency": gain * least / (ranks * threads),
                }
            )
        curves = {
            column: {
                f"{ranks} rank{'s' * (ranks > 1)}": [
                    (ranks * r["Threads"], r[column])
                    for r in rows[-len(layouts) :]
                    if r["Ranks"] == ranks
                ]
                for ranks in dict(layouts)
            }
            for column in ("Tokens/s", "Speed-up", "Efficiency")
        }
        panels = [("Cores", column, lines) for column, lines in curves.items()]
        plot_panels(options.out / f"{workload}.svg", workload.capitalize(), panels)
    write_table(options.out / "table.md", rows)


if __name__ == "__main__":
    main()
