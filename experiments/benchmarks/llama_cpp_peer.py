"""Times Backspool and llama.cpp in turn on the CPU, for each type of weights.

It makes a model of the chosen shape with random weights, and exports the file that llama.cpp runs.
That takes up to 7 GB in --out, which later runs use again. Only the standard library is needed.
"""

import argparse
import json
import math
import os
import random
import statistics
import struct
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import measurements

sys.path.append(str(Path(__file__).parents[1]))
from harness import BACKSPOOL, Figures, bench, figures_of, write_table

TYPES = ["bfloat16", "q8_0", "q4_0"]
PROMPT, NEW_TOKENS = 512, 32
LLAMA = {"model_type": "llama", "num_hidden_layers": 16, "hidden_size": 2048}
LLAMA |= {"intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA |= {"head_dim": 64, "vocab_size": 128256}
GEMMA = {"model_type": "gemma3_text", "num_hidden_layers": 26, "hidden_size": 1152}
GEMMA |= {"intermediate_size": 6912, "num_attention_heads": 4, "num_key_value_heads": 1}
GEMMA |= {"head_dim": 256, "vocab_size": 262144, "sliding_window": 512}
MOE = {"model_type": "qwen3_moe", "num_hidden_layers": 16, "hidden_size": 1024}
MOE |= {"intermediate_size": 4096, "num_attention_heads": 8, "num_key_value_heads": 4}
MOE |= {"head_dim": 128, "vocab_size": 32768, "num_experts": 64, "num_experts_per_tok": 8}
MOE |= {"moe_intermediate_size": 512, "norm_topk_prob": True}
HYBRID = {"model_type": "qwen3_5_text", "num_hidden_layers": 24, "hidden_size": 1024}
HYBRID |= {"intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2}
HYBRID |= {"head_dim": 256, "vocab_size": 248320, "full_attention_interval": 4}
HYBRID |= {f"linear_num_{part}_heads": 16 for part in ("key", "value")}
HYBRID |= {f"linear_{part}_head_dim": 128 for part in ("key", "value")}
CONFIGS = {"llama-1b": LLAMA, "gemma-3-1b": GEMMA, "moe-2b": MOE, "hybrid-0.8b": HYBRID}

Shapes = dict[str, list[int]]


def as_weights(shapes: Shapes) -> Shapes:
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def attention_of(config: dict[str, Any]) -> Shapes:
    width, head = config["hidden_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    gates = queries if config["model_type"] == "qwen3_5_text" else 0
    shapes = {"q_proj": [queries + gates, width], "o_proj": [width, queries]}
    shapes |= {"k_proj": [keys, width], "v_proj": [keys, width]}
    if config["model_type"] != "llama":
        shapes |= {"q_norm": [head], "k_norm": [head]}
    return {f"self_attn.{name}": shape for name, shape in as_weights(shapes).items()}


def delta_net_of(config: dict[str, Any]) -> Shapes:
    width, heads = config["hidden_size"], config["linear_num_value_heads"]
    head = config["linear_value_head_dim"]
    shapes = {"in_proj_qkv": [3 * heads * head, width], "in_proj_z": [heads * head, width]}
    shapes |= {"in_proj_a": [heads, width], "in_proj_b": [heads, width], "norm": [head]}
    shapes |= {"conv1d": [3 * heads * head, 1, 4], "out_proj": [width, heads * head]}
    shapes = as_weights(shapes) | {"A_log": [heads], "dt_bias": [heads]}
    return {f"linear_attn.{name}": shape for name, shape in shapes.items()}


def feed_forward_of(config: dict[str, Any]) -> Shapes:
    width, hidden = config["hidden_size"], config["intermediate_size"]
    if experts := config.get("num_experts"):
        hidden = config["moe_intermediate_size"]
        stacks = {"mlp.experts.gate_up_proj": [experts, 2 * hidden, width]}
        stacks |= {"mlp.experts.down_proj": [experts, width, hidden]}
        return stacks | as_weights({"mlp.gate": [experts, width]})
    shapes = {"mlp.gate_proj": [hidden, width], "mlp.up_proj": [hidden, width]}
    return as_weights(shapes | {"mlp.down_proj": [width, hidden]})


def shapes_of(config: dict[str, Any]) -> Shapes:
    width = config["hidden_size"]
    norms = ["input", "post_attention"]
    if config["model_type"] == "gemma3_text":
        norms += ["pre_feedforward", "post_feedforward"]
    shapes = as_weights({"embed_tokens": [config["vocab_size"], width], "norm": [width]})
    for i in range(config["num_hidden_layers"]):
        is_linear = (i + 1) % config.get("full_attention_interval", 1) != 0
        block = (delta_net_of if is_linear else attention_of)(config) | feed_forward_of(config)
        block |= as_weights({f"{name}_layernorm": [width] for name in norms})
        shapes |= {f"layers.{i}.{name}": shape for name, shape in block.items()}
    return shapes


def make_model(folder: Path, config: dict[str, Any]) -> None:
    header, end = {}, 0
    for name, shape in shapes_of(config).items():
        span = [end, end := end + 2 * math.prod(shape)]
        header[f"model.{name}"] = {"dtype": "BF16", "shape": shape, "data_offsets": span}
    text = json.dumps(header).encode()
    generator = random.Random(0)
    noise = b"".join(struct.pack("<f", generator.gauss(0, 0.02))[2:] for _ in range(1_000_003))
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for at in range(0, end, len(noise)):
            file.write(noise[: end - at])
    config = config | {"max_position_embeddings": 2048, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))


def llama_bench(file: Path, options: argparse.Namespace) -> Figures:
    """Each figure is the better of those with and without flash attention."""
    command = [options.llama_cpp / "llama-bench", "-m", file, "-p", PROMPT, "-n", NEW_TOKENS]
    command += ["-t", options.threads, "-r", options.rounds, "-fa", "0,1", "-ngl", 0, "-o", "json"]
    tests = json.loads(subprocess.check_output(list(map(str, command))))
    return {"version": tests[0]["build_commit"]} | {
        f"{phase}_tokens_per_s": max(statistics.median(t["samples_ts"]) for t in tests if t[key])
        for phase, key in (("prefill", "n_prompt"), ("decode", "n_gen"))
    }


def one_token(model: Path, **keys: object) -> Figures:
    """What it takes to load the model and draw a token."""
    command = [BACKSPOOL, "sample", f"--model={model}", "--prompt=1 2 3", "--max_new_tokens=1"]
    command += [f"--{key}={value}" for key, value in keys.items()]
    start = time.monotonic()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status != 0:
        sys.exit("sample failed")
    return {"Load s": time.monotonic() - start, "Peak MB": usage.ru_maxrss * 1024 / 1e6}


def measure(weights: str, model: Path, options: argparse.Namespace) -> Figures:
    file = options.out / f"{model.name}-{weights}.gguf"
    if not file.exists():
        figures_of(BACKSPOOL, "export", "--json", model=model, out=file, weights=weights)
    keys = {"device": "cpu", "threads": options.threads, "weights": weights}
    keys["dtype"] = "bfloat16" if weights == "bfloat16" else "float32"
    ours, theirs = [], []
    for _ in range(options.turns):
        lengths = {"prompt_tokens": PROMPT, "new_tokens": NEW_TOKENS, "rounds": options.rounds}
        ours.append(bench("infer", str(model), (), **keys, **lengths))
        theirs.append(llama_bench(file, options))
    row: Figures = {"Weights": weights, "File MB": file.stat().st_size / 1e6}
    for phase in ("prefill", "decode"):
        key = f"{phase}_tokens_per_s"
        own, other = (statistics.median(turn[key] for turn in side) for side in (ours, theirs))
        row |= {phase.title(): own, f"llama.cpp's {phase}": other, f"Ratio, {phase}": own / other}
        figure = {
            "work": f"{phase.title()} `{model.name}` from `{weights}`",
            "ours": own,
            "theirs": other,
        }
        peer = {"peer": "llama.cpp", "version": options.version or theirs[0]["version"]}
        measurements.record([figure | peer], "cpu", options.threads, options)
    shares = (turn["decode_gb_per_s"] / turn["read_gb_per_s"] for turn in ours)
    return row | {"Share of bandwidth": statistics.median(shares)} | one_token(model, **keys)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="the folder with a native llama-bench")
    parser.add_argument("types", nargs="*", default=TYPES, help=f"of weights [{' '.join(TYPES)}]")
    parser.add_argument("--shape", choices=CONFIGS, default="llama-1b")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--turns", type=int, default=3, help="the median of this many counts")
    parser.add_argument("--rounds", type=int, default=3, help="and of this many within a turn")
    parser.add_argument("--out", type=Path, default=Path("out/benchmarks"))
    parser.add_argument("--version", help="what to call that build [its commit]")
    measurements.add_options(parser)
    options = parser.parse_args()
    model = options.out / options.shape
    if not (model / "config.json").exists():
        make_model(model, CONFIGS[options.shape])
    rows = []
    for weights in options.types:
        rows.append(measure(weights, model, options))
        write_table(options.out / "llama_cpp.md", rows)


if __name__ == "__main__":
    main()
