#include <gtest/gtest.h>

#include <cstdlib>
#include <vector>

#include "framework/backends/devices.h"
#include "framework/core/replay.h"
#include "framework/nn/parameter_store.h"

namespace backspool {
namespace {

constexpr int64_t kBlock = 16 << 20;

/// Only GPUs give replays an arena of their own. This one does no work, and counts its slabs.
class CountingGpu final : public Device {
 public:
  CountingGpu() : Device({.is_gpu = true, .memory_bytes = 64 * kBlock}) {
    graphs_enabled = false;
    recall_loan = [this] { loans.pop_back(); };
  }
  ~CountingGpu() override { trim(); }
  Memory allocate_pinned(int64_t /*bytes*/) override { return nullptr; }
  void copy(const void* /*from*/, void* /*to*/, int64_t /*bytes*/) override {}
  void convert(In /*from*/, Target /*to*/, int64_t /*count*/) override {}
  void fill(Out /*to*/, int64_t /*count*/, float /*value*/) override {}
  std::unique_ptr<Event> record() override { return open_device("cpu").record(); }

  void replay_with(int blocks) {
    Replay(*this, [&] {
      std::vector<Memory> held(blocks);
      for (Memory& block : held) block = allocate(kBlock);
    })();
  }
  size_t borrow_all() {
    while (const Memory loan = borrow(kBlock)) loans.push_back(loan);
    return loans.size();
  }

  int slabs = 0;
  std::vector<Memory> loans;

 private:
  void* acquire_slab(int64_t bytes) override {
    ++slabs;
    return std::malloc(bytes);
  }
  void release_slab(void* slab, int64_t /*bytes*/) override {
    --slabs;
    std::free(slab);
  }
};

TEST(Loans, TakeHalfOfWhatReplaysHaveLeft) {
  CountingGpu gpu;
  EXPECT_EQ(gpu.borrow_all(), 0);
  gpu.replay_with(8);
  EXPECT_EQ(gpu.borrow_all(), 4);
  EXPECT_EQ(gpu.slabs, 8);
  EXPECT_EQ(gpu.bytes_in_use(), 0);
}

TEST(Loans, AreRecalledBeforeMoreMemoryIsTaken) {
  CountingGpu gpu;
  gpu.replay_with(8);
  gpu.borrow_all();
  for (const int blocks : {4, 5, 8}) {
    gpu.replay_with(blocks);
    EXPECT_EQ(gpu.loans.size(), 8 - blocks);
  }
  EXPECT_EQ(gpu.slabs, 8);
  EXPECT_EQ(gpu.peak_bytes(), 8 * kBlock);
  gpu.borrow_all();
  gpu.trim();
  EXPECT_EQ(gpu.slabs, 0);
}

TEST(Loans, AreRefusedWhereAGraphMayUseTheMemory) {
  CountingGpu gpu;
  gpu.graphs_enabled = true;
  gpu.replay_with(8);
  EXPECT_EQ(gpu.borrow_all(), 0);
}

TEST(Graphs, ComeBackWhenTheLastSuspensionEndsInAnyOrder) {
  CountingGpu gpu;
  gpu.graphs_enabled = true;
  std::shared_ptr<void> first = gpu.suspend_graphs(), second = gpu.suspend_graphs();
  first.reset();
  EXPECT_FALSE(gpu.uses_graphs());
  second.reset();
  EXPECT_TRUE(gpu.uses_graphs());
}

TEST(Graphs, AreSuspendedOnlyWhileAModelOfSeveralRanksLives) {
  CountingGpu gpu;
  gpu.graphs_enabled = true;
  {
    ParameterStore store(Mesh(Group::imagined(2, 0), 2, 1));
    store.allocate(gpu);
    EXPECT_FALSE(gpu.uses_graphs());
    EXPECT_TRUE(gpu.graphs_enabled);
  }
  EXPECT_TRUE(gpu.uses_graphs());
}

}  // namespace
}  // namespace backspool
