"""The workloads of `backspool bench` in PyTorch, as fast as we can make them. Prints one JSON line.

On a GPU the model is compiled, attention is cuDNN's, and a whole step is one CUDA graph. On a CPU
it runs eagerly in float32, as compiling gains nothing there.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional as fn
from torch.nn.attention import SDPBackend, sdpa_kernel

Tensor = Any
Weights = dict[str, Tensor]


class Shape(NamedTuple):
    n_layer: int
    n_head: int
    n_embd: int
    vocab_size: int
    batch_size: int
    block_size: int
    llama: tuple[int, int] | None = None  # Key heads, and the MLP's width.
    bias: bool = False
    dropout: float = 0


SHAPES = {
    "gpt2-124m": Shape(12, 12, 768, 50304, 32, 1024, bias=True),
    "gpt2-124m-cpu": Shape(12, 12, 768, 50304, 4, 256, bias=True),
    "llama-1b": Shape(16, 32, 2048, 128256, 8, 2048, llama=(8, 8192)),
    "llama-135m": Shape(30, 9, 576, 49152, 32, 1024, llama=(3, 1536)),
    "sweep": Shape(6, 8, 256, 228, 64, 256),
    "char": Shape(6, 6, 384, 65, 64, 256, dropout=0.2),
    "char-cpu": Shape(4, 4, 128, 65, 12, 64),
}


class Decoder:
    def __init__(self, shape: Shape, dtype: Any, on_gpu: bool) -> None:
        self.shape, self.stream_dtype = shape, torch.bfloat16 if on_gpu else torch.float32
        width, self.size = shape.n_embd, shape.n_embd // shape.n_head
        self.kv_heads, hidden = shape.llama or (shape.n_head, 4 * width)
        self.weights: Weights = {}
        self.in_float8: dict[str, Any] = {}
        sizes = {"tokens": (shape.vocab_size, width), "norm": (width,)}
        if not shape.llama:
            sizes["places"] = (max(shape.block_size, 1024), width)
        for i in range(shape.n_layer):
            sizes[f"{i}.norm1"] = sizes[f"{i}.norm2"] = (width,)
            sizes[f"{i}.qkv"] = (width + 2 * self.kv_heads * self.size, width)
            sizes[f"{i}.out"] = (width, width)
            sizes[f"{i}.up"] = (hidden * (2 if shape.llama else 1), width)
            sizes[f"{i}.down"] = (width, hidden)
        for name, size in sizes.items():
            start = torch.randn(size) * 0.02 if len(size) == 2 else torch.ones(size)
            self.weights[name] = torch.nn.Parameter(start.to(dtype))
            if shape.bias and name not in ("tokens", "places"):
                self.weights[name + ".bias"] = torch.nn.Parameter(torch.zeros(size[0], dtype=dtype))
        turns = torch.arange(2048)[:, None] / 1e4 ** torch.linspace(0, 1, self.size // 2)
        self.cosines, self.sines = turns.cos(), turns.sin()

    def use_float8(self, emulate: bool) -> None:
        """The blocks' products become torchao's, which scales each operand as a whole."""
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        for name, weight in self.weights.items():
            if name.endswith((".qkv", ".out", ".up", ".down")):
                layer = torch.nn.Linear(weight.size(1), weight.size(0), bias=False, device="meta")
                layer.weight, layer.bias = weight, self.weights.get(name + ".bias")
                config = Float8LinearConfig(emulate=emulate)
                self.in_float8[name] = convert_to_float8_training(layer, config=config)

    def linear(self, name: str, x: Tensor) -> Tensor:
        if name in self.in_float8:
            return self.in_float8[name](x)
        return fn.linear(x, self.weights[name], self.weights.get(name + ".bias"))

    def norm(self, name: str, x: Tensor) -> Tensor:
        gain = self.weights[name]
        if self.shape.llama:
            return fn.rms_norm(x, gain.shape, gain, 1e-5)
        return fn.layer_norm(x, gain.shape, gain, self.weights.get(name + ".bias"))

    def hidden_states(self, ids: Tensor, at: Tensor, caches: list[Tensor] | None = None) -> Tensor:
        """`at` has the tokens' positions. `caches` has each layer's keys, then its values."""
        shape, rate = self.shape, self.shape.dropout
        x = fn.embedding(ids, self.weights["tokens"])
        x = (x if shape.llama else x + fn.embedding(at, self.weights["places"])).to(
            self.stream_dtype
        )
        cos, sin = self.cosines[at], self.sines[at]

        def turned(heads: Tensor) -> Tensor:
            low, high = heads.float().chunk(2, -1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(heads.dtype)

        for i in range(shape.n_layer):
            heads = self.linear(f"{i}.qkv", self.norm(f"{i}.norm1", x)).unflatten(
                2, (-1, self.size)
            )
            q, k, v = heads.transpose(1, 2).split([shape.n_head, self.kv_heads, self.kv_heads], 1)
            if shape.llama:
                q, k = turned(q), turned(k)
            seen = None
            if caches:
                k, v = caches[2 * i].index_copy_(2, at, k), caches[2 * i + 1].index_copy_(2, at, v)
                seen = (torch.arange(k.size(2), device=at.device) <= at)[None, None, None]
            mixed = fn.scaled_dot_product_attention(
                q, k, v, seen, rate, is_causal=not caches, enable_gqa=self.kv_heads < shape.n_head
            )
            x = x + fn.dropout(self.linear(f"{i}.out", mixed.transpose(1, 2).flatten(2)), rate)
            up = self.linear(f"{i}.up", self.norm(f"{i}.norm2", x))
            if shape.llama:
                gates, values = up.chunk(2, -1)
                active = fn.silu(gates) * values
            else:
                active = fn.gelu(up, approximate="tanh")
            x = x + fn.dropout(self.linear(f"{i}.down", active), rate)
        return x

    def loss(self, ids: Tensor, at: Tensor, targets: Tensor) -> Tensor:
        logits = self.linear("tokens", self.norm("norm", self.hidden_states(ids, at)))
        return fn.cross_entropy(logits.flatten(end_dim=1), targets.flatten())

    def next_token(self, ids: Tensor, at: Tensor, caches: list[Tensor] | None = None) -> Tensor:
        last = self.hidden_states(ids, at, caches)[:, -1:]
        return self.linear("tokens", self.norm("norm", last)).argmax(2)


def seconds_for(work: Callable[[], object], calls: int, on_gpu: bool) -> float:
    """The median of five rounds of `calls`, after a warm-up."""
    if on_gpu:
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            work(), work(), work()
        with torch.cuda.graph(graph, stream=side):
            work()
        work = graph.replay

    def one_round() -> float:
        began = time.perf_counter()
        for _ in range(calls):
            work()
        if on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / calls

    one_round()
    return statistics.median(one_round() for _ in range(5))


def train(shape: Shape, on_gpu: bool, autocast: bool, float8: bool) -> dict[str, float]:
    model = Decoder(shape, torch.float32, on_gpu)
    if float8:
        model.use_float8(emulate=not on_gpu)
    weights = list(model.weights.values())
    ids, targets = (
        torch.randint(shape.vocab_size, (shape.batch_size, shape.block_size)) for _ in "xy"
    )
    at = torch.arange(shape.block_size)
    adamw = torch.optim.AdamW(weights, lr=1e-4, fused=True, capturable=on_gpu)
    loss_of = torch.compile(model.loss, dynamic=False) if on_gpu else model.loss

    def step() -> None:
        adamw.zero_grad()
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=on_gpu or autocast):
            loss = loss_of(ids, at, targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        adamw.step()

    torch.set_default_device(None)
    calls = 1 if shape.n_embd > 2000 or (shape.n_embd > 500 and not on_gpu) else 10
    figures = {"tokens_per_s": ids.numel() / seconds_for(step, calls * (1 + on_gpu), on_gpu)}
    return figures | {"peak_gib": torch.cuda.max_memory_allocated() / 2**30} if on_gpu else figures


def infer(shape: Shape, on_gpu: bool) -> dict[str, float]:
    """Less work than `bench` does: prefill keeps no cache, and decode is greedy."""
    torch.set_grad_enabled(False)
    dtype, length = (torch.bfloat16, 1024) if on_gpu else (torch.float32, 512)
    model = Decoder(shape._replace(dropout=0), dtype, on_gpu)
    prompt, places = torch.randint(shape.vocab_size, (1, length)), torch.arange(length)
    token, place = torch.zeros(1, 1, dtype=torch.long), torch.tensor([96])
    size = (1, model.kv_heads, 160, model.size)
    caches = [torch.randn(size, dtype=dtype) for _ in range(2 * shape.n_layer)]
    for cache in caches:
        torch._dynamo.mark_static_address(cache)
    pick = torch.compile(model.next_token, dynamic=False) if on_gpu else model.next_token
    torch.set_default_device(None)
    prefill = seconds_for(lambda: pick(prompt, places), 10 if on_gpu else 1, on_gpu)
    decode = seconds_for(
        lambda: token.copy_(pick(token, place, caches)), 128 if on_gpu else 4, on_gpu
    )
    return {"prefill_tokens_per_s": length / prefill, "decode_tokens_per_s": 1 / decode}


def flash_attention(shape: Shape) -> dict[str, float]:
    """FlashAttention-2's kernels inside a block's passes, in TFLOP/s as `--profile` counts them."""
    model = Decoder(shape._replace(n_layer=4, vocab_size=8), torch.bfloat16, on_gpu=True)
    ids, at = torch.randint(8, (shape.batch_size, shape.block_size)), torch.arange(shape.block_size)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), torch.profiler.profile() as profile:
        for _ in range(5):
            model.hidden_states(ids, at).square().mean().backward()
        torch.cuda.synchronize()
    flops = 2 * ids.numel() * shape.block_size * shape.n_embd
    figures = {}
    for way, products in (("forward", 1), ("backward", 2.5)):
        calls = [e for e in profile.events() if e.name == f"aten::_flash_attention_{way}"]
        microseconds = statistics.median(call.device_time_total for call in calls)
        figures[f"{way}_tflops"] = products * flops / microseconds / 1e6
    return figures


def host_adamw() -> dict[str, float]:
    """Each weight moves 28 bytes: four numbers are read, and three written."""
    weights = [torch.nn.Parameter(torch.ones(1 << 24)) for _ in range(15)]
    for weight in weights:
        weight.grad = torch.rand_like(weight)
    seconds = seconds_for(torch.optim.AdamW(weights, fused=True).step, 1, on_gpu=False)
    return {"gb_per_s": 28 * sum(weight.numel() for weight in weights) / seconds / 1e9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["train", "infer", "attention", "adam"])
    parser.add_argument("workload", choices=SHAPES, nargs="?", default="gpt2-124m")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--autotune", type=int, default=0, help="1 tunes kernels, for minutes")
    parser.add_argument("--autocast", type=int, default=0, help="1 trains in bfloat16 on a CPU too")
    parser.add_argument("--float8", type=int, default=0, help="1 trains in FP8; it needs torchao")
    options = parser.parse_args()
    torch.set_default_device(options.device)
    torch._inductor.config.coordinate_descent_tuning = bool(options.autotune)
    names = ["CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH"]
    on_gpu = options.device == "cuda"
    with sdpa_kernel(
        [getattr(SDPBackend, name) for name in names[not on_gpu :]], set_priority=True
    ):
        shape = SHAPES[options.workload]
        if options.job == "train":
            figures = train(shape, on_gpu, bool(options.autocast), bool(options.float8))
        elif options.job == "attention":
            figures = flash_attention(shape)
        else:
            figures = infer(shape, on_gpu) if options.job == "infer" else host_adamw()
    print(json.dumps(figures | {"torch": torch.__version__}))


if __name__ == "__main__":
    main()
