#include "framework/generation/runner.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "framework/backends/backend.h"

namespace backspool {
namespace {

using SequenceEntry = kernel::Sequences::Entry;

template <class T>
constexpr int64_t kWordsOf = sizeof(T) / sizeof(int32_t);
constexpr int64_t kResultsOfRow = 1 + GenerationRequest::kMostAlternatives;
/// Tuning and capturing a size of batch takes as long as many steps, so it must have come up
/// before.
constexpr int64_t kUsesBeforeGraph = 4;

/// A GPU has a graph and a choice of products for each size, so it gets few: 1 to 4, 8, 16, 24, 32,
/// 48, and the multiples of 32 and then of 64.
int64_t padded_size(int64_t tokens) {
  const auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(tokens)) / 2);
  return tokens <= 4 ? tokens : round_up(tokens, std::clamp<int64_t>(step, 8, 64));
}

}  // namespace

ScoredToken Runner::Results::of(const kernel::Draw& draw) const {
  ScoredToken token{.id = ids[draw.results_at], .logprob = logprobs[draw.results_at]};
  for (int32_t i = draw.results_at + 1; i <= draw.results_at + draw.alternatives; ++i)
    token.alternatives.push_back({ids[i], logprobs[i]});
  return token;
}

int64_t Runner::Layout::adapters_at() const { return draws_at() + rows * kWordsOf<kernel::Draw>; }
int64_t Runner::Layout::entries_at() const {
  return adapters_at() + (mixes_adapters ? tokens + picks() : 0);
}

Runner::Runner(const LanguageModel& model, int64_t pages, int64_t states, int64_t context,
               int64_t rows, float temperature)
    : model_(model),
      device_(model.store().device()),
      cache_(device_, model.cache_shape(), pages + 1, states + 1),
      groups_(model.cache_shape().groups()),
      context_(context),
      rows_(padded_size(rows)),
      is_recurrent_(states > 0),
      temperature_(temperature),
      drawn_(Tensor::empty(device_, {rows_}, DType::int32)),
      ids_(device_.allocate_pinned(2 * kResultsOfRow * drawn_.bytes())),
      logprobs_(device_.allocate_pinned(2 * kResultsOfRow * drawn_.bytes())) {}

Runner::Results Runner::launch(std::span<Segment> segments,
                               const std::function<void()>& fill_masks) {
  turn_ = 1 - turn_;
  const bool only_decodes = std::ranges::all_of(segments, &Segment::only_decodes);
  const Layout layout = write_table(segments, only_decodes);
  feed(layout);
  if (layout.masks == 0) {
    enqueue(layout, Part::whole, only_decodes);
  } else {
    place_masks(segments);
    enqueue(layout, Part::layers, only_decodes);
    fill_masks();
    masks_.view_rows(0, layout.masks).upload(staged_masks_.get());
    enqueue(layout, Part::draws, only_decodes);
  }
  return {device_.record(), static_cast<int32_t*>(ids_.get()),
          static_cast<float*>(logprobs_.get())};
}

void Runner::place_masks(std::span<Segment> segments) {
  const int64_t words = kernel::Sample::mask_words(model_.vocab_size());
  if (!masks_) {
    staged_masks_ = device_.allocate_pinned(rows_ * words * int64_t{sizeof(int32_t)});
    masks_ = Tensor::empty(device_, {rows_, words}, DType::int32);
  }
  const std::span all(static_cast<int32_t*>(staged_masks_.get()), masks_.count());
  for (Segment& segment : segments) {
    const int64_t count =
        std::ranges::count_if(segment.draws, [](const kernel::Draw& d) { return d.mask >= 0; });
    if (count > 0)
      segment.masks = all.subspan((segment.draws.back().mask + 1 - count) * words, count * words);
  }
}

void Runner::enqueue(const Layout& layout, Part part, bool only_decodes) {
  if (!only_decodes) return run(layout, part);
  Graph& graph = graphs_[{layout.tokens, part}];
  if (++graph.uses <= kUsesBeforeGraph || (part == Part::layers && !hidden_))
    return run(layout, part);
  // One that fails is dropped, since it may not have warmed up.
  std::unique_ptr<Replay> replay = std::move(graph.replay);
  if (!replay)
    replay = std::make_unique<Replay>(device_, [this, layout, part] { run(layout, part); });
  (*replay)();
  graph.replay = std::move(replay);
}

void Runner::run(const Layout& layout, Part part) {
  const Tensor all = part == Part::draws ? hidden_ : forward(layout);
  if (layout.rows == 0) return;
  // Before a pipeline's last stage, the hidden states only stand in, and all of them are there.
  const Tensor hidden = all.view_rows(0, layout.rows);
  if (part != Part::layers) return draw(layout, hidden);
  if (!hidden_) hidden_ = Tensor::empty(device_, {rows_, hidden.columns()}, hidden.dtype());
  hidden_.view_rows(0, layout.rows).copy_from(hidden);
}

Runner::Layout Runner::write_table(std::span<Segment> segments, bool only_decodes) {
  const std::vector padding_pages(groups_, std::vector<int32_t>{0});
  Segment padding{.ids = {0}, .pages = padding_pages};
  if (only_decodes) padding.draws.resize(1);
  std::vector<Segment*> order;
  int64_t tokens = 0;
  for (Segment& segment : segments) {
    order.push_back(&segment);
    tokens += std::ssize(segment.ids);
  }
  if (device_.info().is_gpu && (only_decodes || tokens > 64))
    order.insert(order.end(), padded_size(tokens) - tokens, &padding);
  const auto longer = std::stable_partition(order.begin(), order.end(),
                                            [](const Segment* s) { return s->ids.size() == 1; });
  // Side by side, sequences that share pages find them in a GPU's L2 cache.
  if (device_.info().is_gpu) {
    std::stable_sort(order.begin(), longer,
                     [](const Segment* a, const Segment* b) { return a->pages[0] < b->pages[0]; });
  }
  Layout layout{.sequences = std::ssize(order),
                .singles = longer - order.begin(),
                .mixes_adapters = model_.adapter_choices() > 1};
  for (const Segment* segment : order) {
    layout.tokens += std::ssize(segment->ids);
    layout.rows += std::ssize(segment->draws);
    layout.longest = std::max(layout.longest, std::ssize(segment->ids));
  }

  const int64_t lists = groups_ + (is_recurrent_ ? 1 : 0);
  words_.assign(layout.entries_at() + lists * layout.sequences * kWordsOf<SequenceEntry>, 0);
  const auto put = [&]<class T>(int64_t part, int64_t index, const T& value) {
    std::memcpy(&words_[part + index * kWordsOf<T>], &value, sizeof(T));
  };
  const auto append = [&]<class T>(std::span<const T> items) {
    const auto* first = reinterpret_cast<const int32_t*>(items.data());
    const int64_t at = std::ssize(words_);
    words_.insert(words_.end(), first, first + std::ssize(items) * kWordsOf<T>);
    return at;
  };
  int32_t token = 0, row = 0, sequence = 0;
  for (Segment* segment : order) {
    const auto length = static_cast<int32_t>(segment->ids.size());
    const auto position = static_cast<int32_t>(segment->position);
    const std::array state = {segment->state, segment->kept};
    for (int64_t group = 0; group < lists; ++group) {
      const int64_t entries =
          layout.entries_at() + group * layout.sequences * kWordsOf<SequenceEntry>;
      const auto pages_at = static_cast<int32_t>(
          append(group < groups_ ? std::span(segment->pages[group]) : state) - entries);
      put(entries, sequence, SequenceEntry{token, length, position, pages_at});
    }
    ++sequence;
    for (int32_t i = 0; i < length; ++i, ++token) {
      put(0, token, segment->ids[i]);
      put(layout.positions_at(), token, position + i);
      if (layout.mixes_adapters) put(layout.adapters_at(), token, segment->adapter);
    }
    segment->first_row = row;
    int32_t picked = token - static_cast<int32_t>(segment->draws.size());
    for (kernel::Draw& draw : segment->draws) {
      draw.adjustments_at =
          static_cast<int32_t>(append(segment->adjustments.first(draw.adjustments)));
      if (draw.mask >= 0) draw.mask = static_cast<int32_t>(layout.masks++);
      draw.recent_at = picked + 1 - draw.recent;
      draw.results_at = static_cast<int32_t>((turn_ * rows_ + row) * kResultsOfRow);
      if (layout.mixes_adapters) put(layout.adapters_at() + layout.tokens, row, segment->adapter);
      put(layout.picked_at(), row, picked++);
      put(layout.draws_at(), row++, draw);
    }
  }
  return layout;
}

void Runner::feed(const Layout& layout) {
  const int64_t count = std::ssize(words_);
  if (!table_ || table_.count() < count) {
    graphs_.clear();  // They have its address.
    device_.synchronize();
    const Tensor larger =
        Tensor::empty(device_, {std::max<int64_t>(2 * count, 1 << 18)}, DType::int32);
    for (Memory& staged : staged_) staged = device_.allocate_pinned(larger.bytes());
    table_ = larger;  // Last, as an allocation may fail.
  }
  auto* staged = static_cast<int32_t*>(staged_[turn_].get());
  std::ranges::copy(words_, staged);
  backspool::launch(device_, kernel::Feed{.from = staged,
                                          .drawn = drawn_.data<int32_t>(),
                                          .table = table_.data<int32_t>(),
                                          .count = count,
                                          .ids = layout.tokens});
}

AdapterChoice Runner::adapters_of(const Layout& layout) const {
  if (!layout.mixes_adapters) return {};
  const int64_t at = layout.adapters_at();
  // Without any draws, the one picked row only stands in.
  return {
      .ids = table_.view(at, {1, layout.tokens}),
      .picked_ids = table_.view(layout.rows > 0 ? at + layout.tokens : at, {1, layout.picks()})};
}

Tensor Runner::forward(const Layout& layout) const {
  const auto part = [&](int64_t at, int64_t count) { return table_.view(at, {1, count}); };
  const Tensor picked = part(layout.picked_at(), layout.picks());
  return model_.hidden_states(
      part(0, layout.tokens),
      {.cache = &cache_,
       .sequences = {.words = part(layout.entries_at(), table_.count() - layout.entries_at()),
                     .count = layout.sequences,
                     .singles = layout.singles,
                     .longest = layout.longest,
                     .context = context_},
       .picked = layout.rows < layout.tokens ? picked : Tensor(),
       .packing = {.positions = part(layout.positions_at(), layout.tokens)},
       .adapters = adapters_of(layout)});
}

void Runner::draw(const Layout& layout, const Tensor& hidden) const {
  const Tensor logits = model_.logits(hidden, adapters_of(layout), temperature_);
  backspool::launch(device_, kernel::Sample{.logits = logits.data<float>(),
                                            .table = table_.data<int32_t>(),
                                            .draws_at = layout.draws_at(),
                                            .drawn = drawn_.data<int32_t>(),
                                            .ids = static_cast<int32_t*>(ids_.get()),
                                            .logprobs = static_cast<float*>(logprobs_.get()),
                                            .rows = layout.rows,
                                            .columns = logits.columns(),
                                            .classes = model_.vocab_size(),
                                            .masks = masks_ ? masks_.data<int32_t>() : nullptr});
}

}  // namespace backspool
