#!/usr/bin/env python3
"""Times PyTorch's causal attention on the shapes of attention.cpp, forward and backward."""

import time
from collections.abc import Callable

import torch
import triton
from torch.nn.attention import SDPBackend, sdpa_kernel


def milliseconds(call: Callable[[], object]) -> float:
    time.sleep(1)
    return float(triton.testing.do_bench(call))


def rates(batch: int, length: int, heads: int, kv_heads: int, size: int) -> str:
    def projection(count: int) -> torch.Tensor:
        rows = torch.randn(batch, length, count, size, dtype=torch.bfloat16, device="cuda")
        return rows.transpose(1, 2).requires_grad_()

    inputs = projection(heads), projection(kv_heads), projection(kv_heads)
    attention = torch.nn.functional.scaled_dot_product_attention
    out = attention(*inputs, is_causal=True, enable_gqa=True)
    dout = torch.randn_like(out)
    forward_ms = milliseconds(lambda: attention(*inputs, is_causal=True, enable_gqa=True))
    backward_ms = milliseconds(lambda: torch.autograd.grad(out, inputs, dout, retain_graph=True))
    gigaflops = 2e-9 * out.numel() * length
    return f"{gigaflops / forward_ms:.0f} and {2.5 * gigaflops / backward_ms:.0f} TFLOP/s"


def main() -> None:
    for backend in SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION:
        with sdpa_kernel(backend):
            # Neither takes heads of 512.
            for shape in (
                (8, 2048, 32, 8, 64),
                (8, 2048, 16, 8, 128),
                (1, 16384, 16, 8, 128),
                (8, 2048, 8, 2, 256),
            ):
                print(backend.name, "{} x {}, {} and {} heads of {}:".format(*shape), rates(*shape))


if __name__ == "__main__":
    main()
