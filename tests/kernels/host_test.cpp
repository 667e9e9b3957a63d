// The back ends as guests in a process: when memory runs out, beside other threads, and under
// switches that are misspelt.
#include <gtest/gtest.h>
#include <omp.h>

#include <cstdlib>
#include <future>
#include <optional>

#include "framework/backends/cpu/dispatch.h"
#include "framework/backends/cpu/scratch.h"
#include "framework/backends/devices.h"
#include "framework/core/error.h"

// The sanitizer's allocator would otherwise end the process where the system's returns null.
extern "C" const char* __asan_default_options() { return "allocator_may_return_null=1"; }

namespace backspool {
namespace {

constexpr int64_t kTooMany = int64_t{1} << 50;

/// Attention over seeded numbers. Each thread of it packs keys and values in its scratch.
std::vector<float> attended(uint64_t seed, int64_t length) {
  const AttentionShape shape{.heads = 4, .kv_heads = 2, .head_size = 16};
  std::vector<float> qkv(length * shape.qkv_width()), out(length * shape.query_width());
  cpu::run_kernel(kernel::FillNormal{.out = {qkv.data()}, .count = std::ssize(qkv), .key = seed});
  cpu::run_kernel(kernel::Attention{
      .qkv = {qkv.data()}, .out = {out.data()}, .batch = 1, .length = length, .shape = shape});
  return out;
}

TEST(Scratch, KeepsItsBufferWhenItCannotGrow) {
  const float* buffer = cpu::thread_buffer(100);
  EXPECT_THROW(cpu::thread_buffer(kTooMany), OutOfMemory);
  EXPECT_THROW(cpu::thread_buffer(kTooMany / 2), OutOfMemory);
  EXPECT_EQ(cpu::thread_buffer(100), buffer);
}

TEST(Scratch, RunsOutAsAnErrorInsideAParallelLoop) {
  const std::vector<float> expected = attended(1, 70);
  // It asks for scratch before it touches an array.
  EXPECT_THROW(
      cpu::run_kernel(kernel::Attention{.batch = 4, .length = kTooMany, .shape = {1, 1, 8}}),
      OutOfMemory);
  EXPECT_EQ(attended(1, 70), expected);
}

TEST(Scratch, IsNotSharedByHostThreads) {
  const auto repeats = [](uint64_t seed, int64_t length) {
    return std::async(std::launch::async, [=, expected = attended(seed, length)] {
      omp_set_num_threads(2);
      int same = 0;
      while (same < 20 && attended(seed, length) == expected) ++same;
      return same;
    });
  };
  auto one = repeats(1, 300), other = repeats(2, 200);
  EXPECT_EQ(one.get(), 20);
  EXPECT_EQ(other.get(), 20);
}

/// Sets an environment variable while it lives.
class Setting {
 public:
  Setting(const char* name, const char* value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    setenv(name, value, 1);
  }
  ~Setting() { old_ ? setenv(name_, old_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> old_;
};

template <class Action>
std::string refusal_of(Action action) {
  try {
    action();
  } catch (const InputError& error) {
    return error.what();
  }
  return "nothing was refused";
}

TEST(Switches, AnUnknownInstructionSetIsRefused) {
  const Setting setting("BACKSPOOL_SIMD", "avx3");
  const std::string refusal = refusal_of(cpu::instruction_set);
  EXPECT_TRUE(refusal.starts_with("BACKSPOOL_SIMD is 'avx3'; set it to ") &&
              refusal.ends_with(" or none, or unset it"))
      << refusal;
}

TEST(Switches, UnknownKernelsAreRefused) {
  const Setting setting("BACKSPOOL_KERNELS", "portible");
  EXPECT_EQ(refusal_of([] { open_device("auto"); }),
            "BACKSPOOL_KERNELS is 'portible'; set it to portable, or unset it");
}

}  // namespace
}  // namespace backspool
