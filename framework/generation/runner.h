// Runs one pass of the model over a batch of sequences, and draws their tokens.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <span>

#include "framework/backends/generation_kernels.h"
#include "framework/core/replay.h"
#include "framework/generation/request.h"
#include "framework/nn/language_model.h"

namespace backspool {

/// One sequence's part in a pass.
struct Segment {
  std::vector<int32_t> ids;  ///< ~r stands for what row r of the pass before drew.
  int64_t position = 0;      ///< Of the first.
  int32_t adapter = 0;
  std::span<const std::vector<int32_t>> pages;  ///< For each of the cache's groups.
  int32_t state = 0;                            ///< Its slot, in a recurrent model.
  int32_t kept = 0;                             ///< How many of the ids come before any draft.
  std::span<const kernel::Adjustment> adjustments;
  std::vector<kernel::Draw> draws;  ///< For the last tokens. The runner fills in their places.
  int32_t first_row = 0;            ///< The same.
  std::span<int32_t> masks;         ///< The same: room for those of its draws that have one.

  bool only_decodes() const { return ids.size() == 1 && draws.size() == 1 && draws[0].given < 0; }
};

class Runner {
 public:
  /// What a pass draws, once it is done. It lasts until the pass after the next is launched.
  struct Results {
    std::unique_ptr<Event> done;
    const int32_t* ids = nullptr;
    const float* logprobs = nullptr;

    ScoredToken of(const kernel::Draw& draw) const;
  };

  /// A pass has at most `rows` draws. `temperature` divides every logit.
  Runner(const LanguageModel& model, int64_t pages, int64_t states, int64_t context, int64_t rows,
         float temperature);

  const KvCache& cache() const { return cache_; }
  /// Enqueues a pass, without waiting for the device. If any draw has a mask, `fill_masks` is
  /// called while the device runs the model's layers. It first waits for the pass before.
  Results launch(std::span<Segment> segments, const std::function<void()>& fill_masks);

 private:
  /// All that the kernels' launches depend on. The rest is in the table.
  struct Layout {
    int64_t tokens = 0, rows = 0, sequences = 0, singles = 0, longest = 0, masks = 0;
    bool mixes_adapters = false;

    // The table's parts, after the ids. Pages and adjustments come last.
    int64_t positions_at() const { return tokens; }
    int64_t picked_at() const { return 2 * tokens; }
    int64_t picks() const { return std::max<int64_t>(rows, 1); }
    int64_t draws_at() const { return picked_at() + picks(); }
    int64_t adapters_at() const;  ///< Those of the tokens, and then those of the picked ones.
    int64_t entries_at() const;
  };
  /// A pass is whole, or is enqueued in two halves with its masks between them.
  enum class Part : uint8_t { whole, layers, draws };
  struct Graph {
    int64_t uses = 0;
    std::unique_ptr<Replay> replay;
  };

  Layout write_table(std::span<Segment> segments, bool only_decodes);
  void feed(const Layout& layout);
  void place_masks(std::span<Segment> segments);
  void enqueue(const Layout& layout, Part part, bool only_decodes);
  void run(const Layout& layout, Part part);
  AdapterChoice adapters_of(const Layout& layout) const;
  Tensor forward(const Layout& layout) const;
  void draw(const Layout& layout, const Tensor& hidden) const;

  const LanguageModel& model_;
  Device& device_;
  KvCache cache_;
  int64_t groups_, context_, rows_;
  bool is_recurrent_;
  float temperature_;
  std::vector<int32_t> words_;
  Tensor table_, drawn_;
  // The host is at most one pass ahead, so passes take turns at two of everything pinned.
  int turn_ = 0;
  std::array<Memory, 2> staged_;
  Memory ids_, logprobs_;
  // These three are made for the first pass with a mask.
  Memory staged_masks_;
  Tensor masks_, hidden_;
  /// For passes that only decode, by their size.
  std::map<std::pair<int64_t, Part>, Graph> graphs_;
};

}  // namespace backspool
