// Times causal attention alone on an NVIDIA card, in the way that attention_peer.py times
// PyTorch's.
#include <fmt/format.h>

#include <chrono>
#include <cmath>
#include <exception>
#include <functional>
#include <thread>
#include <vector>

#include "framework/backends/backend.h"
#include "framework/backends/devices.h"
#include "framework/core/tensor.h"

namespace backspool {
namespace {

/// The mean of a tenth of a second of calls. Each starts with nothing in the L2 cache. The card
/// rests first, as its clock depends on the power that it has just drawn.
double seconds_per_call(Device& device, const std::function<void()>& call) {
  std::this_thread::sleep_for(std::chrono::seconds(1));
  const Tensor larger_than_cache = Tensor::empty(device, {1 << 26});
  const auto mean_of = [&](double calls) {
    std::vector<std::pair<std::unique_ptr<Event>, std::unique_ptr<Event>>> spans(
        static_cast<size_t>(std::ceil(calls)));
    for (auto& [begin, end] : spans) {
      device.fill(larger_than_cache, larger_than_cache.count(), 0);
      begin = device.record();
      call();
      end = device.record();
    }
    double sum = 0;
    for (const auto& [begin, end] : spans) sum += end->seconds_since(*begin);
    return sum / std::ceil(calls);
  };
  mean_of(1);
  return mean_of(0.1 / mean_of(0.025 / mean_of(3)));
}

void time_attention(Device& device, int64_t batch, int64_t length, const AttentionShape& shape) {
  const auto random = [&](int64_t width, uint64_t key) {
    Tensor all = Tensor::empty(device, {batch, length, width}, DType::bfloat16);
    launch(device, kernel::FillNormal{all, all.count(), 1, key});
    return all;
  };
  const Tensor qkv = random(shape.qkv_width(), 1), dout = random(shape.query_width(), 2);
  const Tensor out = dout.empty_like(), dqkv = qkv.empty_like();
  const Tensor statistics = Tensor::empty(device, {batch, shape.heads, length});
  auto* const lse = statistics.data<float>();
  const double forward = seconds_per_call(device, [&] {
    launch(device, kernel::Attention{.qkv = qkv,
                                     .out = out,
                                     .log_sum_exp = lse,
                                     .batch = batch,
                                     .length = length,
                                     .shape = shape});
  });
  const double backward = seconds_per_call(device, [&] {
    launch(device,
           kernel::AttentionBackward{qkv, out, lse, nullptr, dout, dqkv, batch, length, shape});
  });
  const double teraflops = 2e-12 * static_cast<double>(out.count() * length);
  fmt::print("{} x {}, {} and {} heads of {}: {:.0f} and {:.0f} TFLOP/s\n", batch, length,
             shape.heads, shape.kv_heads, shape.head_size, teraflops / forward,
             2.5 * teraflops / backward);
}

}  // namespace
}  // namespace backspool

int main() try {
  using backspool::time_attention;
  backspool::Device& device = backspool::open_device("cuda");
  time_attention(device, 8, 2048, {32, 8, 64});
  time_attention(device, 8, 2048, {16, 8, 128});
  time_attention(device, 1, 16384, {16, 8, 128});
  time_attention(device, 8, 2048, {8, 2, 256});
  time_attention(device, 8, 2048, {8, 2, 512});
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
