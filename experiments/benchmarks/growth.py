"""Shows what a corpus and a prompt cost at a usual size and at ten times that."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from harness import BACKSPOOL, Figures, write_table


def cost_of(*arguments: object) -> Figures:
    began = time.perf_counter()
    process = subprocess.Popen([BACKSPOOL, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(1)
    return {"Seconds": time.perf_counter() - began, "Peak MiB": usage.ru_maxrss / 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="about a megabyte, such as Tiny Shakespeare")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, default=Path("out/benchmarks"))
    options = parser.parse_args()
    text, rows = options.text.read_text(), []
    with tempfile.TemporaryDirectory() as scratch:
        file, model = Path(scratch, "input.txt"), options.model
        jobs = {
            "`prepare`": (
                text,
                10,
                ["prepare", file, "--tokenizer", model, "-o", scratch, "--overwrite"],
            ),
            "`tokenize`, one word": ("ab" * 500, 100, ["tokenize", "-f", file, "-m", model]),
            "`sample`'s prompt": (text[:2000], 1, ["sample", "-f", file, "-m", model, "-k", 1]),
        }
        for name, (piece, usual, arguments) in jobs.items():
            for copies in (usual, 10 * usual):
                with file.open("w") as out:
                    out.writelines([piece] * copies)
                size = {"Job": name, "Kilobytes": file.stat().st_size / 1000}
                rows.append(size | cost_of(*arguments))
    write_table(options.out / "growth.md", rows)


if __name__ == "__main__":
    main()
