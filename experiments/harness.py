"""What the experiments' scripts share: running the program, and writing tables and plots."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
BACKSPOOL = os.environ.get("BACKSPOOL", str(ROOT / "build/backspool"))

Figures = dict[str, Any]
Curves = Mapping[str, Sequence[tuple[float, float]]]


def figures_of(*command: object, **options: object) -> Figures:
    """Runs a command whose last line of output is a JSON object."""
    words = [*map(str, command), *(f"--{key}={value}" for key, value in options.items())]
    print(*words, file=sys.stderr)
    result = subprocess.run(words, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode != 0:
        sys.exit(result.returncode)
    print(result.stdout, end="", file=sys.stderr)
    return dict(json.loads(result.stdout.splitlines()[-1]))


def bench(job: str, workload: str, launcher: Sequence[str] = (), **options: object) -> Figures:
    return figures_of(*launcher, BACKSPOOL, "bench", job, workload, "--json", **options)


def shown(value: object) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    return f"{float(f'{value:.4g}'):,.0f}" if value >= 1000 else f"{value:.3g}"


def markdown_table(rows: Sequence[Figures]) -> str:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, ["---"] * len(columns), *([shown(r.get(c)) for c in columns] for r in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def write_table(file: Path, rows: Sequence[Figures]) -> None:
    """As Markdown, to the file and to standard output."""
    text = markdown_table(rows)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    print(text)


def new_figure(panels: int, height: float = 3.2) -> tuple[Any, Any]:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "backspool"})
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    size = (max(4 * panels, 7), height)
    figure, axes = plt.subplots(1, panels, figsize=size, layout="constrained", squeeze=False)
    return figure, axes[0]


def save_figure(figure: Any, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, metadata={"Date": None})


def plot_panels(file: Path, title: str, panels: Sequence[tuple[str, str, Curves]]) -> None:
    """Each panel is its x label, its y label and its named curves."""
    figure, axes = new_figure(len(panels))
    for axis, (x_label, y_label, curves) in zip(axes, panels, strict=True):
        for name, points in curves.items():
            axis.plot(*zip(*points, strict=True), marker="o", label=name)
        ticks = sorted({x for points in curves.values() for x, _ in points})
        axis.set_xscale("log", base=2)
        axis.set_xticks(ticks, [f"{x:g}" for x in ticks])
        axis.set(xlabel=x_label, ylabel=y_label, ylim=(0, None))
        axis.legend(frameon=False)
    figure.suptitle(title)
    save_figure(figure, file)
