"""Times the perceptron's passes against its input size, depth and batch."""

import argparse
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from harness import ROOT, figures_of, plot_panels

BASE = {"Inputs": 1024, "Layers": 2, "Batch": 256}
VALUES = {
    "Inputs": [256, 1024, 4096, 16384],
    "Layers": [2, 4, 8, 16],
    "Batch": [64, 256, 1024, 4096],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--program", default=ROOT / "build/perceptron")
    parser.add_argument("--out", type=Path, default=Path("out/backprop"))
    options = parser.parse_args()
    times, shares = [], []
    for name, values in VALUES.items():
        runs = {
            v: figures_of(options.program, options.device, *(BASE | {name: v}).values())
            for v in values
        }
        passes = {
            p: [(v, run[f"{p}_ms"]) for v, run in runs.items()] for p in ("forward", "backward")
        }
        times.append((name, "Milliseconds", passes))
        copying = [
            (v, 100 * r["copy_ms"] / (r["copy_ms"] + r["forward_ms"] + r["backward_ms"]))
            for v, r in runs.items()
        ]
        shares.append((name, "% of copying, forward and backward", {"host to device": copying}))
    plot_panels(options.out / f"{options.device}_time.svg", f"Time on {options.device}", times)
    plot_panels(
        options.out / f"{options.device}_copying.svg", f"Copying on {options.device}", shares
    )


if __name__ == "__main__":
    main()
