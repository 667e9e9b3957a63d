// Replies that a model writes in order to learn from them.
#pragma once

#include "framework/objectives/groups.h"

namespace backspool {

struct DrawnReply {
  std::vector<int32_t> ids;     ///< With the token that ended it, unless it was cut.
  std::vector<float> logprobs;  ///< The sampler's, at its temperature.
  std::string text;
  bool is_cut = false;
  double reward = 0;
};

struct ReplyGroup {
  std::vector<int32_t> prompt;
  std::vector<DrawnReply> replies;

  /// Each reply after the prompt. Its own tokens count, and are the very ids that were drawn.
  Examples sequences() const {
    Examples all;
    for (const DrawnReply& reply : replies) {
      Example whole{prompt, std::vector<bool>(prompt.size())};
      whole.ids.insert(whole.ids.end(), reply.ids.begin(), reply.ids.end());
      whole.counts.resize(whole.ids.size(), true);
      all.push_back(std::make_shared<Example>(std::move(whole)));
    }
    return all;
  }
};

inline int64_t drawn_tokens(std::span<const ReplyGroup> groups) {
  int64_t total = 0;
  for (const ReplyGroup& group : groups) {
    for (const DrawnReply& reply : group.replies) total += std::ssize(reply.ids);
  }
  return total;
}

/// Draws from the weights as they are. All ranks call it together, and each gets every group.
class ReplySource {
 public:
  virtual ~ReplySource() = default;
  virtual std::vector<ReplyGroup> draw(int64_t iter) = 0;
  /// Of the latest draw. Writing it takes time, which a GPU can spend on the update's passes.
  virtual UpdateReport report(int64_t /*iter*/, const std::vector<ReplyGroup>& /*drawn*/) const {
    return {};
  }
  /// One reply to each of the same `count` prompts. It is the greedy one, if there are rewards.
  virtual std::vector<ReplyGroup> draw_held_out(int64_t count) = 0;
};

}  // namespace backspool
