"""Checks that the reading order in docs/architecture.md has real files, and their true length."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def main() -> None:
    page = (ROOT / "docs/architecture.md").read_text()
    stops = re.findall(r"^\| (\d+) \|.*\| (`.*`) \| ([\d,]+) \|$", page, re.MULTILINE)
    if not stops:
        sys.exit("docs/architecture.md has no reading order")
    for stop, names, stated in stops:
        lines = 0
        for pattern in re.findall(r"`([^`]+)`", names):
            files = [*ROOT.glob(pattern), *ROOT.glob(f"framework/{pattern}")]
            if not files:
                sys.exit(f"Stop {stop} of the reading order: there is no {pattern}")
            lines += sum(file.read_text().count("\n") for file in files)
        if abs(lines - int(stated.replace(",", ""))) > lines / 10:
            sys.exit(f"Stop {stop} of the reading order has {lines} lines, not {stated}")


if __name__ == "__main__":
    main()
