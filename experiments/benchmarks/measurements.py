"""Keeps docs/measurements.json, and writes the docs' tables and picture from it."""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from harness import BACKSPOOL, ROOT, Figures, markdown_table, new_figure, save_figure

FILE = ROOT / "docs/measurements.json"
PAGES = [ROOT / "docs/performance.md"]
PICTURE = ROOT / "docs/images/lead.svg"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, default=FILE, help="the file that gets the figures")
    parser.add_argument("--hardware", help="what to call this machine [the name that it gives]")
    parser.add_argument("--commit", help="that the program was built from [git's HEAD]")


def hardware(device: str, threads: int) -> str:
    lines = subprocess.check_output([BACKSPOOL, "info", "--json"]).splitlines()
    (backend,) = (row for row in map(json.loads, lines) if row["backend"] == device)
    name = str(backend["devices"][0]["model"])
    return f"{threads} cores of {name.partition(' (')[0]}" if device == "cpu" else name


def record(rows: list[Figures], device: str, threads: int, options: argparse.Namespace) -> None:
    """Each row updates the one of the same work on the same hardware."""
    head = ["git", "-C", str(ROOT), "rev-parse", "--short", "HEAD"]
    commit = options.commit or subprocess.check_output(head, text=True).strip()
    machine = options.hardware or hardware(device, threads)
    where = {"device": "cpu" if device == "cpu" else "gpu", "hardware": machine}
    earlier = json.loads(options.data.read_text()) if options.data.exists() else []
    kept = {(row["hardware"], row["work"]): row for row in earlier}
    for row in rows:
        key = machine, row["work"]
        kept[key] = kept.get(key, where) | row | {"commit": commit}
    options.data.write_text("[\n" + ",\n".join(map(json.dumps, kept.values())) + "\n]\n")


def ratios_of(row: Figures, rows: list[Figures]) -> list[float]:
    """Of that work on every machine, in order. A machine's row may have only a range of them."""
    same = [r for r in rows if (r["device"], r["work"]) == (row["device"], row["work"])]
    return sorted(x for r in same for x in r.get("ratios") or [r["ours"] / r["theirs"]])


def span(ratios: list[float]) -> str:
    return " to ".join(dict.fromkeys(f"{ratio:.2f}" for ratio in (ratios[0], ratios[-1])))


def table_of(rows: list[Figures]) -> str:
    """A work's rates are those of the first machine that ran it, and its ratios range over all."""
    first, *others = dict.fromkeys(row["hardware"] for row in rows)
    lines = []
    for work in dict.fromkeys(row["work"] for row in rows):
        row = next(row for row in rows if row["work"] == work)
        where = "" if row["hardware"] == first else f", on {row['hardware']}"
        line = {"Work": work + where, "Backspool": row["ours"]}
        if "peer" in row:
            line |= {"Peer": row["peer"], "Its rate": row["theirs"]}
            line |= {"Ratio": span(ratios_of(row, rows))}
        sizes = [f"{row[key]:.3g}" for key in ("our_gib", "their_gib") if key in row]
        lines.append(line | ({"GiB, and the peer's": ", ".join(sizes)} if sizes else {}))
    commits = ", ".join(dict.fromkeys(row["commit"] for row in rows if "commit" in row))
    peers = dict.fromkeys(f"{row['peer']} {row['version']}" for row in rows if "version" in row)
    text = f"Tokens/s on {first}, with Backspool at {commits}, beside {', '.join(peers)}."
    if others:
        text += " A range of ratios also covers any of these machines that ran the work: "
        text += f"{', '.join(others)}."
    return f"{text}\n\n{markdown_table(lines)}"


def filled(page: str, rows: list[Figures]) -> str:
    """A table goes between the comments `measured: DEVICE` and `end`."""
    return re.sub(
        r"(<!-- measured: (\w+) -->\n).*?(?=<!-- end -->)",
        lambda mark: mark[1] + table_of([row for row in rows if row["device"] == mark[2]]) + "\n",
        page,
        flags=re.DOTALL,
    )


def draw(rows: list[Figures]) -> None:
    """A bar is solid up to the least ratio of any machine, and pale from there to the most."""
    figure, axes = new_figure(2, 4.6)
    figure.set_figwidth(11)
    for axis, device in zip(axes, ("gpu", "cpu"), strict=True):
        machine = next(row["hardware"] for row in rows if row["device"] == device)
        own = [row for row in rows if row["hardware"] == machine and "peer" in row]
        for peer, colour in (("PyTorch", "C0"), ("llama.cpp", "C1")):
            if places := [i for i, row in enumerate(own) if row["peer"] == peer]:
                ratios = [ratios_of(own[i], rows) for i in places]
                axis.barh(places, [r[0] for r in ratios], color=colour, label=f"over {peer}")
                bars = axis.barh(places, [r[-1] for r in ratios], color=colour, alpha=0.35)
                axis.bar_label(bars, [f"{span(r)}×" for r in ratios], padding=3)
        axis.set_yticks(range(len(own)), [row["work"].replace("`", "") for row in own])
        axis.axvline(1, color="black", linewidth=1)
        axis.invert_yaxis()
        title = machine if device == "gpu" else "CPUs, from the worst host to the best"
        axis.set(title=title, xlabel="Backspool's tokens/s over the peer's")
        axis.margins(x=0.35)
    figure.legend(
        *axes[1].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    save_figure(figure, PICTURE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only fail if a table is out of date")
    options = parser.parse_args()
    rows = json.loads(FILE.read_text())
    for page in PAGES:
        text = filled(page.read_text(), rows)
        if options.check and text != page.read_text():
            sys.exit(f"{page.name} is out of date; run experiments/benchmarks/measurements.py")
        page.write_text(text)
    if not options.check:
        draw(rows)


if __name__ == "__main__":
    main()
