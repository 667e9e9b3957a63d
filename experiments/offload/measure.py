"""Measures what offloading costs, and writes a table for each part that is named."""

import argparse
import json
import mmap
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from harness import BACKSPOOL, ROOT, Figures, bench, figures_of, write_table


def train(config: Path, **keys: object) -> list[Figures]:
    with tempfile.TemporaryDirectory() as out_dir:
        options = [f"--{key}={value}" for key, value in keys.items()]
        command = [BACKSPOOL, "train", str(config), "--json", f"--out_dir={out_dir}", *options]
        return list(map(json.loads, subprocess.check_output(command).splitlines()))


def host(options: argparse.Namespace) -> list[Figures]:
    """Llama 1B with its state in host memory. AdamW moves 28 bytes for each weight."""
    peer = figures_of(sys.executable, ROOT / "experiments/benchmarks/pytorch_peer.py", "adam")
    rows = []
    for helps in (1, 0):
        ours = bench(
            "train", "llama-1b", ["env", f"BACKSPOOL_GPU_HELPS={helps}"], offload="host", rounds=3
        )
        on_gpu = ours["update_share_on_gpu"]
        rows.append(
            {
                "Updated on the GPU": f"{on_gpu:.0%}",
                "Tokens/s": ours["tokens_per_s"],
                "Device GiB": ours["peak_gib"],
                "The cores' GB/s": 28 * (1 - on_gpu) * ours["update_weights_per_s"] / 1e9,
                "PyTorch's GB/s": peer["gb_per_s"],
            }
        )
    return rows


def disk_rate(folder: Path) -> float:
    """Bytes/s of direct I/O over 3 GiB, with eight streams reading and eight writing at once."""
    size, streams, requests = 12 << 20, 16, 256
    folder.mkdir(parents=True, exist_ok=True)
    file = os.open(folder, os.O_TMPFILE | os.O_RDWR | os.O_DIRECT)
    os.posix_fallocate(file, 0, size * requests)
    buffers = [mmap.mmap(-1, size) for _ in range(streams)]
    for buffer in buffers:
        buffer.write(os.urandom(size))

    def stream(number: int, writes: bool) -> None:
        for i in range(number, requests, streams):
            (os.pwritev if writes else os.preadv)(file, [buffers[number]], i * size)

    for writers in ([True] * streams, [True, False] * (streams // 2)):  # The first pass allocates.
        began = time.perf_counter()
        with ThreadPoolExecutor(streams) as pool:
            list(pool.map(stream, range(streams), writers))
        seconds = time.perf_counter() - began
    os.close(file)
    return size * requests / seconds


def nvme(options: argparse.Namespace) -> list[Figures]:
    """GPT-2 124M with its state on a disk."""
    ceiling = disk_rate(options.disk)
    ours = bench("train", "gpt2-124m", offload="nvme", offload_dirs=options.disk, rounds=3)
    rate = ours["disk_bytes_per_weight"] * ours["update_weights_per_s"]
    return [{"Tokens/s": ours["tokens_per_s"], "GB/s": rate / 1e9, "The disk's": ceiling / 1e9}]


def large(options: argparse.Namespace) -> list[Figures]:
    """Ten steps of a Llama of 5.7 billion weights."""
    lines = train(Path(__file__).with_name("large.yaml"), dataset=options.text)
    return [
        {"Step": line["iter"], "Loss": line["loss"], "Tokens/s": float(line["tokens_per_s"])}
        for line in lines
    ]


def topk(options: argparse.Namespace) -> list[Figures]:
    """What keeping fewer gradients does to the loss."""
    config, rows = ROOT / "configs/shakespeare_char_cpu.yaml", []
    for keep in (1, 0.1, 0.01):
        lines = train(
            config, dataset=options.text, device="cpu", grad_keep_fraction=keep, eval_interval=2000
        )
        rows.append({"Kept": f"{keep:.0%}", "Validation loss": f"{lines[-1]['val_loss']:.3f}"})
    return rows


def traffic(options: argparse.Namespace) -> list[Figures]:
    """Bytes for each weight and step, on the emulated card."""
    rows = []
    for dtype in ("float32", "bfloat16"):
        for keep in (1, 0.01):
            keys = {
                "offload": "fpga",
                "xclbin": "emulated",
                "offload_dirs": options.disk,
                "rounds": 1,
            }
            ours = bench("train", "char-cpu", (), dtype=dtype, grad_keep_fraction=keep, **keys)
            rows.append(
                {
                    "Weights": dtype,
                    "Kept": f"{keep:.0%}",
                    "Drive": float(ours["disk_bytes_per_weight"]),
                    "Host and card": float(ours["card_bytes_per_weight"]),
                }
            )
    return rows


def main() -> None:
    parts = {part.__name__: part for part in (host, nvme, large, topk, traffic)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--text", default="input.txt", help="Tiny Shakespeare, for large and topk")
    parser.add_argument(
        "--disk", type=Path, default=Path("out/offload"), help="a folder on the drive"
    )
    parser.add_argument("--out", type=Path, default=Path("out/offload"))
    options = parser.parse_args()
    for name in options.parts:
        write_table(options.out / f"{name}.md", parts[name](options))


if __name__ == "__main__":
    main()
