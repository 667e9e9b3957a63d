"""Checks that the reading order in docs/architecture.md has real files, and their true length.

With --write, it corrects the lengths.
"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/architecture.md"
STOP = re.compile(r"^(\| (\d+) \|.*\| (`.*`) \| )([\d,]+) \|$", re.MULTILINE)


def length_of(stop: re.Match[str]) -> int:
    lines = 0
    for pattern in re.findall(r"`([^`]+)`", stop[3]):
        files = [*ROOT.glob(pattern), *ROOT.glob(f"framework/{pattern}")]
        if not files:
            sys.exit(f"Stop {stop[2]} of the reading order: there is no {pattern}")
        lines += sum(file.read_text().count("\n") for file in files)
    return lines


def main() -> None:
    page = PAGE.read_text()
    if not STOP.search(page):
        sys.exit("docs/architecture.md has no reading order")
    if "--write" in sys.argv:
        PAGE.write_text(STOP.sub(lambda stop: f"{stop[1]}{round(length_of(stop), -1):,} |", page))
        return
    for stop in STOP.finditer(page):
        lines = length_of(stop)
        if abs(lines - int(stop[4].replace(",", ""))) > lines / 10:
            sys.exit(
                f"Stop {stop[2]} of the reading order has {lines} lines; correct it with --write"
            )


if __name__ == "__main__":
    main()
