// The update rules for an FPGA. A tile is read in bursts, updated a beat at each clock, and written
// back in bursts. The emulated card compiles this same file.
#include "offload/fpga/hls/kernels.h"

#include "framework/core/update_rules.h"

namespace {

constexpr uint32_t kLanes = 16, kTileBeats = 256, kTile = kLanes * kTileBeats;

union Word {
  uint32_t bits;
  float value;
};

float to_float(uint32_t bits) { return Word{bits}.value; }

uint32_t to_bits(float value) {
  Word word{};
  word.value = value;
  return word.bits;
}

/// Rounds to nearest even, and keeps a NaN.
uint32_t to_bfloat16(uint32_t bits) {
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  return (is_nan ? bits | 0x400000U : bits + 0x7fffU + (bits >> 16 & 1U)) >> 16;
}

void move_beats(const Beat* from, Beat* to, uint32_t beats) {
#pragma HLS inline
  for (uint32_t b = 0; b < beats; ++b) {
#pragma HLS pipeline II = 1
    to[b] = from[b];
  }
}

/// Scatters the entries that fall into the tile from `first` on, and returns the next one's number.
uint32_t scatter(const Beat* pairs, uint32_t next, uint32_t entries, uint32_t first, Beat* tile) {
#pragma HLS inline
  for (uint32_t b = 0; b < kTileBeats; ++b) {
#pragma HLS pipeline II = 1
    tile[b] = Beat{};
  }
  for (; next < entries; ++next) {
#pragma HLS pipeline
    const Beat beat = pairs[next / 8];
    const uint32_t at = beat.lane[next % 8 * 2] - first;
    if (at >= kTile) break;
    tile[at / kLanes].lane[at % kLanes] = beat.lane[next % 8 * 2 + 1];
  }
  return next;
}

void write_narrow(const Beat* tile, Beat* out, uint32_t beats) {
#pragma HLS inline
  for (uint32_t b = 0; 2 * b < beats; ++b) {
#pragma HLS pipeline II = 1
    Beat packed;
    for (uint32_t i = 0; i < kLanes; ++i) {
      const Beat& from = tile[2 * b + i / 8];
      packed.lane[i] = to_bfloat16(from.lane[i % 8 * 2]) | to_bfloat16(from.lane[i % 8 * 2 + 1])
                                                               << 16;
    }
    out[b] = packed;
  }
}

template <class Rule, bool kSparse>
void update(const Beat* grads, Beat* master, Beat* state1, Beat* state2, Beat* out, uint32_t count,
            uint32_t stride, uint32_t entries, bool narrow, const backspool::UpdateScalars& scalars,
            float decay, float clip) {
#pragma HLS inline
  Beat g[kTileBeats] = {}, w[kTileBeats] = {}, s1[kTileBeats] = {}, s2[kTileBeats] = {};
  uint32_t next_entry = 0;
  for (uint32_t first = 0; first < count; first += kTile) {
    const uint32_t size = count - first < kTile ? count - first : kTile;
    const uint32_t beats = (size + kLanes - 1) / kLanes, at = first / kLanes,
                   apart = stride / kLanes;
    if (kSparse) {
      next_entry = scatter(grads, next_entry, entries, first, g);
    } else {
      move_beats(grads + at, g, beats);
    }
    move_beats(master + at, w, beats);
    move_beats(state1 + apart + at, s1, beats);
    if (Rule::kStates == 2) move_beats(state2 + 2 * apart + at, s2, beats);
    for (uint32_t b = 0; b < beats; ++b) {
#pragma HLS pipeline II = 1
      for (uint32_t i = 0; i < kLanes; ++i) {
        if (b * kLanes + i >= size) continue;
        float weight = to_float(w[b].lane[i]), one = to_float(s1[b].lane[i]),
              two = to_float(s2[b].lane[i]);
        Rule::apply(scalars, decay, to_float(g[b].lane[i]) * clip, weight, one, two);
        w[b].lane[i] = to_bits(weight);
        s1[b].lane[i] = to_bits(one);
        s2[b].lane[i] = to_bits(two);
      }
    }
    narrow ? write_narrow(w, out + at / 2, beats) : move_beats(w, out + at, beats);
    move_beats(w, master + at, beats);
    move_beats(s1, state1 + apart + at, beats);
    if (Rule::kStates == 2) move_beats(s2, state2 + 2 * apart + at, beats);
  }
}

}  // namespace

// clang-format off
#define DEFINE_KERNEL(name, Rule, is_sparse)                                                      \
  BACKSPOOL_FPGA_KERNEL(name) {                                                                   \
    _Pragma("HLS interface m_axi port=grads bundle=grads max_read_burst_length=64")               \
    _Pragma("HLS interface m_axi port=master bundle=master max_read_burst_length=64")             \
    _Pragma("HLS interface m_axi port=state1 bundle=state1 max_read_burst_length=64")             \
    _Pragma("HLS interface m_axi port=state2 bundle=state2 max_read_burst_length=64")             \
    _Pragma("HLS interface m_axi port=out bundle=out max_write_burst_length=64")                  \
    update<backspool::Rule, is_sparse>(                                                           \
        grads, master, state1, state2, out, count, stride, entries, narrow != 0,                  \
        {learning_rate, beta1, beta2, eps, correction1, correction2}, decay, clip);               \
  }
// clang-format on

DEFINE_KERNEL(adam, AdamWRule, false)
DEFINE_KERNEL(sgd, SgdRule, false)
DEFINE_KERNEL(adagrad, AdagradRule, false)
DEFINE_KERNEL(topk_adam, AdamWRule, true)
DEFINE_KERNEL(topk_sgd, SgdRule, true)
DEFINE_KERNEL(topk_adagrad, AdagradRule, true)
