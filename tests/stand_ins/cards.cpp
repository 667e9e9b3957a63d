// A CUDA plug-in whose cards are the CPU. STAND_IN_CARDS has a letter for each: `o` is an old one,
// `s` one that shares the host's memory, and `f` one with the CPU's types and its reference of FP8.
// Its graphs replay kernels and copies without the host code around them, as real ones do.
// While there is a file named `full`, it has no more memory to give.
#include <cuda_runtime.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "framework/backends/cpu/cpu_backend.h"
#include "framework/backends/plugin.h"
#include "framework/core/error.h"

namespace backspool {
namespace {

std::vector<Card> stand_in_cards() {
  std::vector<Card> cards;
  for (const char age : std::string_view(std::getenv("STAND_IN_CARDS"))) {
    const std::string number = std::to_string(cards.size());
    cards.push_back({{.id = "cuda:" + number,
                      .model = age == 'o' ? "Old" : "New",
                      .is_gpu = age != 'f',
                      .memory_bytes = int64_t{4} << 30,
                      .address = number,
                      .shares_host_memory = age == 's'},
                     age == 'o' ? "is older than Ampere" : ""});
    cards.back().info.has_float8 = age == 'f';
  }
  return cards;
}

class StandInCard final : public Backend {
 public:
  using Backend::Backend;

  void run(const kernel::Any& kernel) override {
    stream_.enqueue([this, kernel] { cpu_.run(kernel); });
  }
  void copy(const void* from, void* to, int64_t bytes) override {
    stream_.enqueue([=] { std::memmove(to, from, bytes); });
  }
  Memory allocate_pinned(int64_t bytes) override { return cpu_.allocate_pinned(bytes); }
  std::unique_ptr<Event> record() override {
    require(stream_.capture.expired(), "the host waits for a capture");
    return cpu_.record();
  }
  void* native_stream() override { return &stream_; }

 private:
  void* acquire_slab(int64_t bytes) override {
    return access("full", F_OK) == 0 ? nullptr : std::aligned_alloc(256, bytes);
  }
  void release_slab(void* slab, int64_t /*bytes*/) override { std::free(slab); }
  std::function<void()> capture(const std::function<void()>& work) override {
    const auto graph = std::make_shared<StandInStream::Graph>();
    stream_.capture = graph;
    work();
    return [nodes = *graph] {
      for (const auto& node : nodes) node();
    };
  }

  Backend& cpu_ = cpu::backend();
  StandInStream stream_;
};

}  // namespace

BACKSPOOL_PLUGIN_ENTRY const void* backspool_plugin() {
  static const GpuPlugin plugin{stand_in_cards,
                                [](int index) -> Backend& {
                                  static auto* card = new StandInCard(stand_in_cards()[index].info);
                                  return *card;
                                },
                                [](Device& /*device*/) {
                                  while (access("stuck", F_OK) == 0) sleep(1);
                                }};
  return &plugin;
}

}  // namespace backspool
