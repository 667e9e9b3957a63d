"""Checks that every #include follows the arrows of the graph in docs/architecture.md."""

import graphlib
import re
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
TOPS = ("framework", "models", "optimizers", "offload", "runs", "server", "cli", "python")


def node_of(path: Path) -> str:
    """A folder of framework/ or runs/, or else a top folder, with everything below it."""
    top, *rest = path.parts
    if top in ("framework", "runs") and len(rest) > 1:
        return rest[0]
    return "api" if top == "runs" and path.suffix == ".h" else top


def reachable() -> dict[str, set[str]]:
    """For each node, those that it may include."""
    arrows: dict[str, set[str]] = defaultdict(set)
    page = (ROOT / "docs/architecture.md").read_text()
    for tail, heads in re.findall(r"^  (\w+)(?:\[.*\])? --> (.+)$", page, re.MULTILINE):
        arrows[tail].update(heads.split(" & "))
    below: dict[str, set[str]] = {}
    for node in graphlib.TopologicalSorter(arrows).static_order():  # It refuses a cycle.
        below[node] = {node}.union(*(below[head] for head in arrows.get(node, ())))
    return below


def main() -> None:
    below = reachable()
    faults = []
    for file in sorted(file for top in TOPS for file in (ROOT / top).rglob("*")):
        if file.suffix not in (".h", ".cpp", ".cu", ".cuh"):
            continue
        path = file.relative_to(ROOT)
        for name in re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE):
            tail, head = node_of(path), node_of(Path(name))
            if name.startswith(tuple(f"{top}/" for top in TOPS)) and head not in below.get(
                tail, ()
            ):
                faults.append(f"{path} includes {name}, but no arrows lead from {tail} to {head}")
    if faults:
        sys.exit("\n".join([*faults, "The arrows are in docs/architecture.md."]))


if __name__ == "__main__":
    main()
