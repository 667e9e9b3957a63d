"""Times the shapes of published models on a GPU, with random weights.

CONFIGS has a folder for each model that the cases name, with its config.json. A case that fails
does not stop the others, and each result is printed as a line of JSON as soon as it is known.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from harness import BACKSPOOL, Figures

LORA = "--lora_rank=16"
RECOMPUTED = f"{LORA} --recompute=true"
QLORA = f"{RECOMPUTED} --weights=q4_0"
NARROW = "--state_dtype=bfloat16"


def train(model: str, rows: int, length: int, keys: str = "") -> str:
    return f"train {model} --batch_size={rows} --block_size={length} {keys}"


def groups(model: str, objective: str, count: int, prompt: int, keys: str = "") -> str:
    sizes = f"--examples_per_update={count} --prompt_tokens={prompt} --new_tokens=512"
    return f"train {model} --objective={objective} {sizes} {keys}"


# The arguments of `bench`. A word with @ names a folder in CONFIGS.
CASES = {
    "qwen-long": train("@Qwen3-0.6B", 1, 16384),
    "qwen-lora": train("@Qwen3-0.6B", 2, 2048, LORA),
    "qwen-distill": train("@Qwen3-0.6B", 8, 2048, "--teacher=@Qwen3-1.7B"),
    "qwen-grpo": groups("@Qwen3-0.6B", "grpo", 32, 256),
    "qwen-decode": "infer @Qwen3-0.6B",
    "qwen-1.7b": train("@Qwen3-1.7B", 8, 2048),
    "1b-heads": train("llama-1b", 8, 2048, "--n_head=8 --n_kv_head=2"),
    "1b-dpo": groups("llama-1b", "dpo", 16, 512, LORA),
    "1b-adapters": f"serve llama-1b --clients=64 --adapters=8 {LORA}",
    "8b-whole": train("llama-8b", 4, 2048, NARROW),
    "8b-float8": train("llama-8b", 4, 2048, f"{NARROW} --dtype=float8"),
    "8b-lora": train("llama-8b", 12, 2048, LORA),
    "8b-qlora": train("llama-8b", 4, 2048, QLORA),
    "8b-prefill": "infer llama-8b --prompt_tokens=32768 --rounds=1",
    "14b-host": train(
        "@dense-14b", 2, 2048, f"{NARROW} --offload=host --gradient_accumulation_steps=8 --rounds=1"
    ),
    "gpt2-nvme": "train gpt2-124m --offload=nvme --offload_dirs=nvme --rounds=1",
    "gemma-lora": train("@gemma-3-1b-it", 8, 2048, LORA),
    "gemma-qlora": train("@gemma-3-27b-it", 2, 2048, QLORA),
    "gemma-decode": "infer @gemma-3-27b-it --weights=q4_0",
    "moe": train("@moe-2b", 8, 2048),
    "moe-bfloat16": train("@moe-2b", 8, 2048, NARROW),
    "30b-lora": train("@Qwen3-30B-A3B", 4, 2048, RECOMPUTED),
    "30b-qlora": train("@Qwen3-30B-A3B", 4, 2048, QLORA),
    "30b-decode": "infer @Qwen3-30B-A3B",
    "30b-serve": "serve @Qwen3-30B-A3B --clients=128",
    "oss-lora": train("@gpt-oss-20b", 1, 2048, RECOMPUTED),
    "oss-decode": "infer @gpt-oss-20b",
    "9b-lora": train("@Qwen3.5-9B", 4, 2048, RECOMPUTED),
    "9b-long": train("@Qwen3.5-9B", 1, 32768, f"{RECOMPUTED} --rounds=1"),
    "9b-decode": "infer @Qwen3.5-9B",
    "9b-serve": "serve @Qwen3.5-9B --clients=128",
}


def measure(name: str, configs: Path, keys: list[str]) -> Figures:
    words = [word.replace("@", f"{configs}/") for word in CASES[name].split()]
    command = [BACKSPOOL, "bench", *words, "--device=cuda", "--json", *keys]
    start = time.monotonic()
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    figures = {"case": name, "status": result.returncode}
    figures |= {"seconds": round(time.monotonic() - start)}
    return figures | {"results": [json.loads(line) for line in result.stdout.splitlines()]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, metavar="CONFIGS")
    parser.add_argument("cases", nargs="*", help=f"[all] {', '.join(CASES)}")
    parser.add_argument("--keys", default="", help="more for `bench`, as in --keys=--profile")
    options = parser.parse_args()
    for name in set(options.cases) - set(CASES):
        parser.error(f"there is no case called {name}")
    has_failed = False
    for name in options.cases or CASES:
        figures = measure(name, options.configs, options.keys.split())
        print(json.dumps(figures), flush=True)
        has_failed |= figures["status"] != 0
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
