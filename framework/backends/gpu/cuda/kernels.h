// Our own kernels for NVIDIA's tensor cores.
#pragma once

#include "framework/backends/gpu/vendor.h"

namespace backspool::gpu {

// Matrix products for the cases in which they beat cuBLASLt. Each returns false for any other.

// These three take transposed weights, and apply the activation if there is one.
/// A few rows against a large matrix, as in decoding.
bool try_gemv(Gpu& gpu, const kernel::Matmul& k, const Activation* activation);
/// A server's tens of rows, on Hopper. Only this one takes an adapter.
bool try_thin_gemm(Gpu& gpu, const kernel::Matmul& k, const Activation* activation);
/// Up to a few hundred rows against interleaved quantised weights.
bool try_blocks(Gpu& gpu, const kernel::Matmul& k, const Activation* activation);

// These take groups, and no adapter.
/// A few rows in each, against transposed weights, with the activation if there is one.
bool try_grouped_gemv(Gpu& gpu, const kernel::Matmul& k, const Activation* activation);
/// Many rows, on Hopper and on any card.
bool try_fused_groups(Gpu& gpu, const kernel::Matmul& k);
bool try_grouped_gemm(Gpu& gpu, const kernel::Matmul& k);

/// Large products with an adapter, or whose activation or softmax runs in the epilogue.
bool try_fused(Gpu& gpu, const kernel::Matmul& k);
bool try_fused(Gpu& gpu, const kernel::MlpUp& k);
bool try_fused(Gpu& gpu, const kernel::MlpDownBackward& k);
bool try_fused(Gpu& gpu, const kernel::HeadLoss& k);

/// Both thin products of an adapter of small rank, at once.
bool try_adapter_backward(Gpu& gpu, const kernel::AdapterUpBackward& k);

/// The delta rule a chunk at a time, for bfloat16 heads of a multiple of 8, up to 128.
bool try_chunks(Gpu& gpu, const kernel::DeltaRule& k);
bool try_chunks(Gpu& gpu, const kernel::DeltaRuleBackward& k);

constexpr int kWidestHead = 512;
/// For bfloat16 heads of a multiple of 8, up to kWidestHead.
void flash_attention(Gpu& gpu, const AttentionProblem& p);
/// Returns false if the card has too little shared memory for these heads.
bool try_grouped_decode(Gpu& gpu, Decode k);
/// With `d.frequencies`, the head size must be a power of two, from 16 to 256.
void flash_attention_backward(Gpu& gpu, const AttentionProblem& p, const AttentionGradients& d);

}  // namespace backspool::gpu
