"""Compares generating through the Python package with the `sample` command.

The command's time is its own, for the prompt and the tokens. Python's is that of the whole call.
They take turns, and each figure is the median of the rounds.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import backspool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7)
    wanted = parser.parse_args()
    prompt = "Once upon a time"
    settings = {"max_new_tokens": wanted.tokens, "ignore_eos": True, "seed": 1}
    settings["device"] = wanted.device
    model = backspool.load(wanted.model, quiet=True, **settings)

    def command() -> tuple[str, float]:
        words = [sys.executable, "-m", "backspool", "sample", "--json", "-m", wanted.model]
        words += ["-p", prompt, *(f"--{key}={value}" for key, value in settings.items())]
        result = subprocess.run(words, capture_output=True, text=True, check=True)
        seconds = re.findall(r"tokens in +([\d.]+) s", result.stderr)
        return json.loads(result.stdout)["text"], sum(map(float, seconds))

    def timed(work: Callable[[], str]) -> tuple[str, float]:
        start = time.perf_counter()
        return work(), time.perf_counter() - start

    ways: dict[str, Callable[[], tuple[str, float]]] = {
        "command": command,
        "generate": lambda: timed(lambda: model.generate(prompt).text),
        "stream": lambda: timed(lambda: "".join(model.stream(prompt))),
    }
    rounds = [{name: way() for name, way in ways.items()} for _ in range(wanted.rounds)]
    if len({text for results in rounds for text, _ in results.values()}) > 1:
        sys.exit("they did not all generate the same text")
    for name in ways:
        rates = [wanted.tokens / results[name][1] for results in rounds]
        share = statistics.median(results["command"][1] / results[name][1] for results in rounds)
        print(
            f"{name:<9} {statistics.median(rates):8.1f} tokens/s ({min(rates):.1f} to "
            f"{max(rates):.1f}), {share:.1%} of the command's"
        )


if __name__ == "__main__":
    main()
