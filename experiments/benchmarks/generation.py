"""Times `sample` on a chat model: a batch against one sequence, and speculation against none."""

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from harness import BACKSPOOL, write_table

PASSAGE = (
    "The lighthouse keeper climbed the stairs every evening at six. He trimmed the wick, wiped the "
    "salt from the glass, and wrote the weather in a green book. On Mondays a boat brought bread, "
    "lamp oil and letters from his sister, who kept bees in the hills. In winter it was often "
    "late, and he lived on fish and turnips. He said that he never felt lonely, because every ship "
    "that passed in the night was a kind of visitor."
)
EDIT = f"{PASSAGE}\n\nRepeat the passage above word for word, but change Mondays to Fridays."
# The latest digits have always come before, and what followed them says nothing about the next.
DIGITS = "0." + "".join(random.Random(0).choices("0123456789", k=300))


def decode_rate(model: str, arguments: list[str]) -> tuple[float, list[int]]:
    command = [BACKSPOOL, "sample", "-m", model, "-k", "100", "--seed=1", "--json"]
    result = subprocess.run([*command, *arguments], capture_output=True, text=True, check=True)
    rate = re.findall(r"\(decode\).*\(([\d.]+) token/s", result.stderr)[0]
    return float(rate), json.loads(result.stdout.splitlines()[0])["ids"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--turns", type=int, default=5, help="the median of this many counts")
    parser.add_argument("--out", type=Path, default=Path("out/benchmarks/generation.md"))
    options, others = parser.parse_known_args()
    cases = {
        "8 samples": (["--instruct", "-p", EDIT, "--ignore-eos"], "--num-samples=8"),
        "Speculation, an edit": (["--instruct", "-p", EDIT, "--temperature=0"], "--speculate=8"),
        "Speculation, random digits": (["-p", DIGITS, "--top-k=10", "--temp=9"], "--speculate=8"),
    }
    rows = []
    for name, (common, change) in cases.items():
        turns = [
            [decode_rate(options.model, [*common, *more, *others]) for more in ([], [change])]
            for _ in range(options.turns)
        ]
        plain, changed = (statistics.median(turn[i][0] for turn in turns) for i in range(2))
        is_same = all(one[1] == other[1] for one, other in turns)
        rows.append(
            {"Case": name, "Without": plain, "With": changed, "Ratio": changed / plain}
            | {"Same tokens": is_same}
        )
    write_table(options.out, rows)


if __name__ == "__main__":
    main()
