// Flash attention, forward. For each head,
//
//   S = scale Q K^T, masked      P = softmax(S), row by row      O = P V.
//
// S has length^2 elements, and writing it out would take far longer than computing it. The online
// softmax avoids that. Each query keeps a running maximum m, a sum l and an unnormalised output o,
// and meets the keys a tile at a time:
//
//   m' = max(m, the tile's scores)      p = exp(scores - m')      r = exp(m - m')
//   l' = r l + sum(p)                   o' = r o + p V
//
// At the end O = o / l. Backward needs only the log-sum-exp, m + log l, to rebuild P. Any m would
// give the same O, as long as nothing overflows. So m rises only when a score is far above it, and
// most tiles skip the rescaling.
//
// A block owns queries of one head, 64 for each of its teams, and streams the keys and values that
// they can see. S and P never leave the registers, so device memory sees Q and O once, and K and V
// once for each block, mostly from the L2 cache. With a KV cache, tiles come from its pages. If O
// is too wide for the registers, each launch makes some of its columns.
#pragma once

#include "framework/backends/gpu/cuda/flash.cuh"

namespace backspool::gpu::flash {

/// A team's rows of the softmax.
template <class P, bool kDrops>
class OnlineSoftmax {
 public:
  /// `top` is the position of the team's first query.
  BACKSPOOL_DEVICE OnlineSoftmax(const AttentionProblem& p, const Assignment& mine, int top)
      : p_(p),
        mask_(p, mine.sequence, top),
        dropout_(dropout_of<kDrops>(p, mine.sequence, mine.head)),
        top_(top) {
    for (float& m : max_) m = kLowestScore;
  }

  BACKSPOOL_DEVICE const Mask<P, false>& mask() const { return mask_; }

  /// Turns the scores of the keys from `key` on into their weights.
  BACKSPOOL_DEVICE void weigh(Sums<P, P::kStep>& scores, int key) {
    // The hardware has 2^x, so log2(e) rides along with the scale.
    const float scale = p_.scale * kLog2e;
    mask_.apply(scores, key, -INFINITY);
    float own_max[P::kRows][2];  // Two short chains take less time than a long one.
#pragma unroll
    for (int i = 0; i < std::size(scores); ++i) {
      float& m = own_max[P::slot_of(i)][i % 2];
      m = i < 2 * P::kRows ? scores[i] : fmaxf(m, scores[i]);
    }
    float highest[P::kRows];
    bool is_far_above = false;
#pragma unroll
    for (int r = 0; r < P::kRows; ++r) {
      highest[r] = fmaxf(own_max[r][0], own_max[r][1]) * scale;
      is_far_above |= highest[r] > max_[r] + kSlack;
    }
    has_risen_ = __any_sync(~0U, is_far_above);
    if (has_risen_) {
#pragma unroll
      for (int r = 0; r < P::kRows; ++r) {  // Four neighbouring threads share each row.
        const float found = warp_reduce(highest[r], Max(), 4);
        const float risen = found > max_[r] + kSlack ? found : max_[r];
        factor_[r] = fast_exp2(max_[r] - risen);
        max_[r] = risen;
        sum_[r] *= factor_[r];
      }
    }
#pragma unroll
    for (int i = 0; i < std::size(scores); ++i) {
      const int r = P::slot_of(i);
      scores[i] = fast_exp2(fmaf(scores[i], scale, -max_[r]));
      sum_[r] += scores[i];
      // Dropout comes after the softmax, so the sum above includes what is dropped.
      if (kDrops && !dropout_.keeps(top_ + P::row_in(r), key + P::column_of(i))) scores[i] = 0;
    }
  }

  /// Brings the output of the earlier keys to the scale of the latest weights.
  BACKSPOOL_DEVICE void rescale(Sums<P, P::kWidth>& sums) const {
    if (!has_risen_) return;
#pragma unroll
    for (int i = 0; i < std::size(sums); ++i) sums[i] *= factor_[P::slot_of(i)];
  }

  BACKSPOOL_DEVICE void store(Sums<P, P::kWidth>& sums, const Heads& to, const Assignment& mine) {
#pragma unroll
    for (int r = 0; r < P::kRows; ++r) {
      float sum = warp_reduce(sum_[r], Add(), 4);
      if (p_.sinks) sum += fast_exp2(float(p_.sinks.as<bf16>()[mine.head]) * kLog2e - max_[r]);
      const int query = mine.own_first + P::row_in(r);
      if (p_.log_sum_exp != nullptr && query < p_.length && threadIdx.x % 4 == 0) {
        p_.log_sum_exp[p_.statistic(mine.sequence, mine.head, query)] =
            (max_[r] + __log2f(sum)) * (1 / kLog2e);
      }
      factor_[r] = __fdividef(kDrops ? p_.dropout.scale() : 1, sum);
    }
#pragma unroll
    for (int i = 0; i < std::size(sums); ++i) sums[i] *= factor_[P::slot_of(i)];
    Fragment<P>::round(sums).store(to, mine);
  }

 private:
  /// How far a score may be above m, in powers of two.
  static constexpr float kSlack = 8;

  const AttentionProblem& p_;
  Mask<P, false> mask_;
  DropoutMask dropout_;
  int top_;
  float max_[P::kRows], sum_[P::kRows] = {}, factor_[P::kRows];  // The maxima include the scale.
  bool has_risen_;
};

/// Goes through a key head's rows from `first` on: in a sequence's own, or in the pages of its
/// `entry`.
class KeyWalk {
 public:
  BACKSPOOL_DEVICE KeyWalk(const AttentionProblem& p, int sequence,
                           const kernel::Sequences::Entry& entry, int head, int first)
      : p_(p),
        sequence_(sequence),
        head_(head),
        row_(unsigned(first) % p.keys.rows),
        left_(entry.position + entry.length - first),
        page_(p.sequences.pages_of(entry) + unsigned(first) / p.keys.rows) {}

  /// Where the next `count` lie. A sequence may have no page past its end, so those lie past a
  /// page, and read as zeros.
  BACKSPOOL_DEVICE Origin next(int count) {
    const Origin origin = left_ > 0 ? Origin{p_.sequences ? *page_ : sequence_, head_, row_}
                                    : Origin{0, head_, p_.keys.rows};
    left_ -= count;
    row_ += count;
    if (row_ >= p_.keys.rows) {
      row_ = 0;
      ++page_;
    }
    return origin;
  }

 private:
  const AttentionProblem& p_;
  int sequence_, head_, row_, left_;
  const int32_t* page_;
};

/// Calls `launch` with the problem of each `width` columns of the output.
template <class Launch>
void each_part(const AttentionProblem& p, int width, Launch launch) {
  for (int column = 0; column < p.values.size; column += width) {
    AttentionProblem part = p;
    part.values = p.values.from_column(column);
    part.out = p.out.from_column(column);
    launch(part);
  }
}

void forward_on_hopper(Gpu& gpu, const AttentionProblem& p);

}  // namespace backspool::gpu::flash
