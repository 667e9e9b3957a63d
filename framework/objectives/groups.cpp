#include "framework/objectives/groups.h"

#include <algorithm>
#include <bit>

#include "framework/autograd/tape.h"
#include "framework/core/random.h"
#include "framework/core/replay.h"
#include "framework/data/sampler.h"

namespace backspool {
namespace {

/// How many inputs all the sequences have in common. A last token is no input.
int64_t common_places(const Examples& group) {
  const std::vector<int32_t>& first = group[0]->ids;
  int64_t count = std::ssize(first) - 1;
  for (const auto& sequence : group) {
    const int64_t alike = std::ranges::mismatch(first, sequence->ids).in1 - first.begin();
    count = std::min({count, alike, sequence->size() - 1});
  }
  return count;
}

/// As one row. A GPU tunes its products for each size, so it gets 16 sizes to a doubling.
Tensor padded_row(Device& device, std::vector<int32_t> words, int32_t padding) {
  if (device.info().is_gpu) {
    const auto step =
        static_cast<int64_t>(std::max<size_t>(std::bit_floor(words.size()) / 16, 128));
    words.resize(round_up(std::ssize(words), step), padding);
  }
  return Tensor::from_ints(device, {1, std::ssize(words)}, words);
}

struct PlannedBatch {
  std::vector<Examples> groups;
  int64_t first_sequence = 0, places = 0;
};

std::vector<PlannedBatch> plan_batches(std::span<const Examples> groups, int64_t places) {
  std::vector<PlannedBatch> batches;
  int64_t number = 0;
  for (const Examples& group : groups) {
    for (const auto& sequence : group) {
      const bool begins_group = &sequence == &group.front();
      const int64_t wanted = begins_group ? places_in({&group, 1}) : sequence->size() - 1;
      const bool begins_batch = batches.empty() || batches.back().places + wanted > places;
      if (begins_batch) batches.push_back({.first_sequence = number});
      PlannedBatch& batch = batches.back();
      if (begins_batch || begins_group) batch.groups.emplace_back();
      batch.groups.back().push_back(sequence);
      batch.places += sequence->size() - 1;
      ++number;
    }
  }
  return batches;
}

}  // namespace

GroupBatch::GroupBatch(Device& device, std::span<const Examples> groups, int64_t first_sequence)
    : first_sequence_(first_sequence) {
  std::vector<int32_t> ids, positions, places;  // For each token of the row,
  std::vector<int32_t> tokens, firsts, repeats, whole_positions, following;  // of the sequences,
  std::vector<int32_t> picked, targets;                                      // and that counts.
  for (const Examples& group : groups) {
    const int64_t common = common_places(group), start = std::ssize(ids);
    for (const auto& sequence : group) {
      const auto inputs = static_cast<int32_t>(sequence->size() - 1);
      const int64_t first_target = std::ssize(targets);
      for (int32_t i = 0; i < inputs; ++i) {
        const bool is_there = i < common && &sequence != &group.front();
        const auto token = static_cast<int32_t>(is_there ? start + i : std::ssize(ids));
        if (!is_there) {
          ids.push_back(sequence->ids[i]);
          positions.push_back(i);
          places.push_back(static_cast<int32_t>(tokens.size()));
        }
        tokens.push_back(token);
        firsts.push_back(is_there ? -1 : token);
        repeats.push_back(is_there ? token : -1);
        whole_positions.push_back(i);
        following.push_back(inputs - 1 - i);
        if (!sequence->counts[i + 1]) continue;
        picked.push_back(token);
        targets.push_back(sequence->ids[i + 1]);
      }
      tokens_.push_back({first_target, std::ssize(targets)});
    }
  }
  ids_ = padded_row(device, ids, 0);
  picked_ = padded_row(device, picked, -1);
  targets_ = padded_row(device, targets, -1);
  packing_ = {padded_row(device, positions, 0), padded_row(device, following, 0)};
  if (tokens.size() == ids.size()) return;
  packing_.unshared = {padded_row(device, tokens, -1), padded_row(device, whole_positions, 0),
                       padded_row(device, places, -1), padded_row(device, firsts, -1),
                       padded_row(device, repeats, -1)};
}

Tensor GroupBatch::hidden_states(const LanguageModel& model, Recompute recompute,
                                 float temperature) const {
  const Tensor hidden =
      pick_rows(model.hidden_states(ids_, {.recompute = recompute, .packing = packing_}), picked_);
  return temperature == 1 ? hidden : scale(hidden, 1 / temperature);
}

Tensor GroupBatch::log_probabilities(const LanguageModel& model, Recompute recompute,
                                     float temperature) const {
  return backspool::log_probabilities(hidden_states(model, recompute, temperature),
                                      model.output(temperature), targets_);
}

Tensor with_slopes(const Tensor& x, std::span<const float> slopes) {
  return sum(multiply(x, Tensor::from_floats(x.device(), x.shape(), slopes)));
}

// No two batches need have one shape, so each is a replay's first call: tuned, and never captured.

void for_each_batch(Device& device, std::span<const Examples> groups, int64_t places,
                    const std::function<void(const GroupBatch&)>& use) {
  for (const PlannedBatch& batch : plan_batches(groups, places))
    Replay(device, [&] { use({device, batch.groups, batch.first_sequence}); })();
}

void backpropagate_batches(const LanguageModel& model, std::span<const Examples> groups,
                           int64_t places, Gradient& gradient,
                           const std::function<Tensor(const GroupBatch&)>& use) {
  const ParameterStore& store = model.store();
  if (groups.empty()) {
    // As a pass would, it waits for any update that still reads the last gradients.
    store.reach({0, std::ssize(store.parameters())});
    return gradient.accumulate(true, true, [] {});
  }
  int64_t sequences = 0;
  for (const Examples& group : groups) sequences += std::ssize(group);
  for_each_batch(store.device(), groups, places, [&](const GroupBatch& batch) {
    const bool is_last = batch.sequences().end == sequences;
    gradient.accumulate(batch.sequences().first == 0, is_last, [&] {
      Tape tape;
      const Tensor root = use(batch);
      if (is_last) gradient.begin_last_backward();
      tape.backward(root);
    });
  });
}

int64_t places_in(std::span<const Examples> groups) {
  int64_t total = 0;
  for (const Examples& group : groups) {
    for (const auto& sequence : group) total += sequence->size() - 1;
  }
  return total;
}

std::vector<int64_t> items_of_update(int64_t count, uint64_t key, int64_t per_update,
                                     int64_t iter) {
  const int64_t updates = ceil_div(count, per_update), epoch = iter / updates;
  const Range own = Range{0, per_update}.shifted(iter % updates * per_update).within({0, count});
  const Sampler order = Sampler::of_items(count, key);
  std::vector<int64_t> items;
  for (int64_t i = own.first; i < own.end; ++i) items.push_back(order.start_of(epoch * count + i));
  return items;
}

}  // namespace backspool
