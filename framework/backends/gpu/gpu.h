// What GPU kernels know of their device, and the function that enqueues each of them.
#pragma once

#include <cstdint>
#include <memory>

#include "framework/backends/gpu/runtime.h"
#include "framework/backends/kernels.h"
#include "framework/core/device.h"

namespace backspool::gpu {

class Vendor;

/// Up to here a product is like a matrix-vector one (GEMV): its time goes into reading the weights.
constexpr int kMostGemvRows = 4;

struct Gpu {
  static constexpr int64_t kTickets = 1 << 16;

  Device& device;
  cudaStream_t stream = nullptr;
  int multiprocessors = 0;
  int shared_bytes = 0;    ///< The most shared memory that one block may have.
  bool is_hopper = false;  ///< Whether the loaded code has Hopper's own instructions.
  /// Counters with which blocks find out which of them finished last. They are 0 between kernels.
  unsigned* tickets = nullptr;
  Vendor* vendor = nullptr;
};

/// Temporary device memory. It may be dropped as soon as the kernels that use it are enqueued.
template <class T>
class Scratch {
 public:
  Scratch(const Gpu& gpu, int64_t count) : memory_(gpu.device.allocate(count * sizeof(T))) {}
  T* data() const { return static_cast<T*>(memory_.get()); }

 private:
  Memory memory_;
};

/// Throws an Error that names `what` unless the call succeeded.
void check(cudaError_t status, const char* what);
/// Throws an Error: this kernel cannot take `what` above `limit` on a GPU.
void check_limit(int64_t value, int64_t limit, const char* what);

/// Throws an Error: this kernel does not take that type.
[[noreturn]] void reject_type(DType dtype);
/// Tells the user that heads of this size miss the tensor cores.
void note_slow_attention(int size, int widest);

template <class... Pointers>
bool is_aligned(const Pointers*... pointers) {
  return ((reinterpret_cast<uintptr_t>(pointers) % 16 == 0) && ...);
}

void run(Gpu& gpu, const kernel::Fill& k);
void run(Gpu& gpu, const kernel::FillNormal& k);
void run(Gpu& gpu, const kernel::Copy& k);
void run(Gpu& gpu, const kernel::Accumulate& k);
void run(Gpu& gpu, const kernel::Map& k);
void run(Gpu& gpu, const kernel::Drop& k);
void run(Gpu& gpu, const kernel::Sum& k);
void run(Gpu& gpu, const kernel::ColumnSum& k);
void run(Gpu& gpu, const kernel::Softmax& k);
void run(Gpu& gpu, const kernel::SoftmaxBackward& k);
void run(Gpu& gpu, const kernel::Matmul& k);
void run(Gpu& gpu, const kernel::BatchedMatmul& k);
void run(Gpu& gpu, const kernel::AdapterDown& k);
void run(Gpu& gpu, const kernel::AdapterUpBackward& k);
void run(Gpu& gpu, const kernel::MlpUp& k);
void run(Gpu& gpu, const kernel::MlpDownBackward& k);
void run(Gpu& gpu, const kernel::Embedding& k);
void run(Gpu& gpu, const kernel::EmbeddingBackward& k);
void run(Gpu& gpu, const kernel::AddNorm& k);
void run(Gpu& gpu, const kernel::AddNormBackward& k);
void run(Gpu& gpu, const kernel::Attention& k);
void run(Gpu& gpu, const kernel::AttentionBackward& k);
void run(Gpu& gpu, const kernel::HeadNormBackward& k);
void run(Gpu& gpu, const kernel::CrossEntropy& k);
void run(Gpu& gpu, const kernel::KlDivergence& k);
void run(Gpu& gpu, const kernel::HeadLoss& k);
void run(Gpu& gpu, const kernel::SummarizeLogits& k);
void run(Gpu& gpu, const kernel::SplitCrossEntropy& k);
void run(Gpu& gpu, const kernel::Histogram& k);
void run(Gpu& gpu, const kernel::Sparsify& k);
void run(Gpu& gpu, const kernel::Compact& k);
void run(Gpu& gpu, const kernel::Update& k);
void run(Gpu& gpu, const kernel::MuonMomentum& k);
void run(Gpu& gpu, const kernel::MuonStep& k);
void run(Gpu& gpu, const kernel::NormalizeRows& k);
void run(Gpu& gpu, const kernel::Quantize& k);
void run(Gpu& gpu, const kernel::QuantizedActivation& k);
void run(Gpu& gpu, const kernel::Feed& k);
void run(Gpu& gpu, const kernel::Sample& k);
void run(Gpu& gpu, const kernel::SinksBackward& k);
void run(Gpu& gpu, const kernel::Route& k);
void run(Gpu& gpu, const kernel::RouteBackward& k);
void run(Gpu& gpu, const kernel::Combine& k);
void run(Gpu& gpu, const kernel::CombineBackward& k);
void run(Gpu& gpu, const kernel::Balance& k);
void run(Gpu& gpu, const kernel::DeltaInputs& k);
void run(Gpu& gpu, const kernel::DeltaInputsBackward& k);
void run(Gpu& gpu, const kernel::DeltaRule& k);
void run(Gpu& gpu, const kernel::DeltaRuleBackward& k);
void run(Gpu& gpu, const kernel::GatedNorm& k);
void run(Gpu& gpu, const kernel::GatedNormBackward& k);

/// As `Backend::interleave`.
bool interleave(Gpu& gpu, Out matrix, int64_t rows, int64_t columns);

/// Adds up [bands, targets, columns] partial sums into at most three targets. An absent one is
/// skipped.
void finish_column_sums(Gpu& gpu, const float* partial, int64_t bands, int64_t columns,
                        std::initializer_list<Target> targets);

}  // namespace backspool::gpu
