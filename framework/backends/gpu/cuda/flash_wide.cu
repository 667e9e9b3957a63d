// Flash attention's backward pass (see flash_backward.cu) for heads of more than 128. A team's
// registers hold only 256 columns of one gradient, so each gradient has a pass of its own:
//
//   values:   P = exp(scale K Q^T - lse), which is kept      dV = P dO
//   keys:     dS = P * (V dO^T - delta), kept in its place   dK = scale dS Q
//   queries:                                                 dQ = scale dS^T K
//
// With heads this wide, a score costs far more to compute again than to keep in device memory. So
// there are still five products, and no two blocks add to one gradient. Columns from 256 on take
// further passes, which only read what was kept.
//
// What is kept must not grow as length^2, so long sequences go in chunks of queries. Between
// chunks, dK and dV wait in float32.
#include "framework/backends/gpu/cuda/flash_backward.cuh"

namespace backspool::gpu::flash {
namespace {

constexpr int kWidth = 256;
/// A chunk keeps at most so many tiles for each tile of a sequence: all of them, for 2,048 tokens
/// or a window of 1,024.
constexpr int kKeptTiles = 17;

enum class Gradient { values, keys, queries };

/// The pass that makes P or dS has D columns of its own side in shared memory, and in the others D
/// is 0. Tiles are streamed in slices, which before Hopper must fit the 99 KiB of the smaller
/// cards.
template <int D, bool kHopper = BACKSPOOL_HOPPER>
struct WidePlan : Plan<kWidth, kHopper ? 2 : 1, kHopper ? 1 : 2, kTile> {
  static constexpr int kSlice = kHopper ? kWidth : 64;
  using OwnSlice = SharedTile<WidePlan::kTeams * kTile, kSlice>;
  static constexpr int kOwnBytes = D / kSlice * OwnSlice::kBytes;
  using Layout =
      RingLayout<kHopper ? ((224 << 10) - kOwnBytes) / Tile<kSlice>::kBytes : 4, Tile<kSlice>>;
  static constexpr int kBytes = kOwnBytes + Layout::kBytes;
};

/// The tiles on and below the diagonal, `width` at most for each tile of queries, row by row.
struct Band {
  int width;

  BACKSPOOL_PORTABLE int64_t before(int64_t row) const {
    const int64_t rising = row < width ? row : width;
    return rising * (rising + 1) / 2 + (row - rising) * width;
  }
};

struct WidePass : Backward {
  Source scored, summed;  ///< The streamed operands of the first product, and of the second.
  Heads own, to;
  int first_tile, end_tile;  ///< Of the chunk's queries.
  Band band;
  uint4* kept;      ///< A tile has 4 x 4 blocks of 16 keys and 16 queries, as a warp holds them.
  float4* waiting;  ///< For each tile of keys: its sums, as a team holds them.

  static constexpr int kTileFours = kTile * kTile / 8;

  BACKSPOOL_DEVICE uint4* kept_at(int sequence, int head, int query_tile, int key_tile) const {
    const int64_t skipped = band.before(first_tile), each = band.before(end_tile) - skipped;
    const int64_t tile = band.before(query_tile + 1) - 1 - (query_tile - key_tile) - skipped;
    return kept + ((int64_t{sequence} * p.queries.count + head) * each + tile) * kTileFours +
           threadIdx.x % kWarp;
  }
};

/// A team's tile of P or dS, which the L2 cache evicts before what blocks share. A weight that
/// dropout drops is kept with a minus sign.
template <class P>
struct Kept : Fragment<P, kTile> {
  /// A warp reads four blocks along its keys, or if kTransposed, along its queries.
  template <bool kTransposed>
  BACKSPOOL_DEVICE void read(const uint4* tile) {
    const int warp = P::row_in(0) / 16;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const uint4 block = __ldcs(tile + (kTransposed ? c * 4 + warp : warp * 4 + c) * kWarp);
      uint32_t(&to)[4] = this->words[c][0];
      to[0] = block.x;
      to[kTransposed ? 2 : 1] = block.y;
      to[kTransposed ? 1 : 2] = block.z;
      to[3] = block.w;
    }
  }
  BACKSPOOL_DEVICE void write(uint4* tile) const {
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const uint32_t(&from)[4] = this->words[c][0];
      __stcs(tile + (P::row_in(0) / 16 * 4 + c) * kWarp, uint4{from[0], from[1], from[2], from[3]});
    }
  }
  template <class Change>
  BACKSPOOL_DEVICE void each_word(Change change) {
#pragma unroll
    for (int i = 0; i < kTile / 2; i += 2) change(this->word(i));
  }
};

template <Gradient kGradient, int D>
__global__ void __launch_bounds__(WidePlan<D>::kThreads, WidePlan<D>::kBlocks)
    flash_wide(const __grid_constant__ WidePass k) {
  using P = WidePlan<D>;
  using OwnSlice = P::OwnSlice;
  constexpr bool kOwnsKeys = kGradient != Gradient::queries,
                 kReads = D == 0 || kGradient == Gradient::keys;
  constexpr int kSlice = P::kSlice, kScored = D / kSlice, kSlices = kScored + kWidth / kSlice;
  const AttentionProblem& p = k.p;
  const Assignment mine(P{}, k.to.count, !kOwnsKeys, kOwnsKeys ? 0 : k.first_tile * kTile);
  pdl_wait();
  if (mine.sequence >= p.batch) return;
  // The other side's tiles go from the last to the first, so the blocks of a head read them
  // together.
  const int last_row = min(mine.first + P::kTeams * kTile, p.length) - 1,
            own_tile = mine.own_first / kTile;
  const int farthest = shuffle(kOwnsKeys ? p.queries_of(mine.sequence, last_row).last
                                         : p.keys_of(mine.sequence, mine.first).first,
                               0) /
                       kTile;
  const int first_tile = kOwnsKeys ? max(mine.first / kTile, k.first_tile) : farthest;
  const int last_tile = kOwnsKeys ? min(farthest, k.end_tile - 1) : last_row / kTile;
  if (last_tile < first_tile) return;
  const int heads = kOwnsKeys ? p.gqa_ratio : 1, steps = (last_tile - first_tile + 1) * heads;
  const int first_head = kOwnsKeys ? mine.head * heads : unsigned(mine.head) / p.gqa_ratio;

  const auto own_slice = [](int i) {
    return OwnSlice{shared_address(dynamic_shared_memory()) + i * OwnSlice::kBytes};
  };
  if constexpr (D > 0) {
#pragma unroll 1
    for (int i = 0; i < kScored; ++i)
      copy_tile<P::kThreads>(own_slice(i), k.own,
                             {mine.sequence, mine.head, mine.first, i * kSlice});
    cp_async_commit();
  }
  auto ring = make_ring<P, typename P::Layout>(
      steps * kSlices,
      [&](unsigned number, auto stage) {
        const unsigned step = number / kSlices;
        const int slice = number % kSlices;
        stage.load(
            stage.first(), slice < kScored ? k.scored : k.summed,
            {mine.sequence, first_head + int(step % heads), (last_tile - int(step / heads)) * kTile,
             (slice < kScored ? slice : slice - kScored) * kSlice});
      },
      P::kOwnBytes);
  if constexpr (D > 0) {
    cp_async_wait<0>();
    fence_async_proxy();
    __syncthreads();
  }

  Sums<P, kWidth> sums = {};
  const bool has_rows = mine.own_first < p.length;
  const auto each_waiting = [&](auto body) {
    const int64_t tile =
        (int64_t{mine.sequence} * p.keys.count + mine.head) * ceil_div(p.length, kTile) + own_tile;
    float4* own = k.waiting + tile * (kTile * kWidth / 4) + threadIdx.x % P::kTeamThreads;
#pragma unroll
    for (int i = 0; i < std::size(sums); i += 4) body(own[i / 4 * P::kTeamThreads], sums + i);
  };
  if (kOwnsKeys && has_rows && mine.first < k.first_tile * kTile)
    each_waiting([](float4 four, float* to) {
      to[0] = four.x;
      to[1] = four.y;
      to[2] = four.z;
      to[3] = four.w;
    });

  const Mask<P, kOwnsKeys> mask(p, mine.sequence, mine.own_first);
  const auto sees = [&](int tile) {
    return has_rows && tile >= first_tile && !mask.hides_all(tile * kTile, kTile);
  };
  const auto kept_at = [&](int head, int tile) {
    return kOwnsKeys ? k.kept_at(mine.sequence, head, tile, own_tile)
                     : k.kept_at(mine.sequence, mine.head, own_tile, tile);
  };
  // What was kept is read a step before it is needed.
  Kept<P> coming{};
  const auto read_ahead = [&](int head, int tile) {
    if (head == first_head + heads) {
      head = first_head;
      --tile;
    }
    if (kReads && sees(tile)) coming.template read<!kOwnsKeys>(kept_at(head, tile));
  };
  read_ahead(first_head, last_tile);

  for (int tile = last_tile; tile >= first_tile; --tile) {
#pragma unroll 1
    for (int head = first_head; head < first_head + heads; ++head) {
      if (!sees(tile)) {
        read_ahead(head + 1, tile);
#pragma unroll 1
        for (int i = 0; i < kSlices; ++i) {
          ring.acquire();
          ring.release();
        }
        continue;
      }
      Kept<P> weights = coming;
      if constexpr (D > 0) {
        float2 statistics[kTile / 8];
        const auto* all =
            reinterpret_cast<const float2*>(k.statistics_of(mine.sequence, head, tile * kTile));
#pragma unroll
        for (int i = 0; i < kTile / 8; ++i)
          statistics[i] = all[i * 8 + threadIdx.x % 4 * 2 + (kGradient == Gradient::keys)];
        const auto statistic = [&](int i) {
          return i % 2 == 0 ? statistics[i / 4].x : statistics[i / 4].y;
        };
        Sums<P, kTile> dots;
#pragma unroll
        for (int i = 0; i < kScored; ++i) {
          const Resident<P, OwnSlice> own(own_slice(i), mine.own_first - mine.first);
          const auto other = ring.acquire().first();
          i == 0 ? own.issue_scores(dots, other) : own.template issue_scores<true>(dots, other);
          finish(dots);
          ring.release();
        }
        if constexpr (kGradient == Gradient::values) {
          mask.apply(dots, tile * kTile, -INFINITY);
#pragma unroll
          for (int i = 0; i < std::size(dots); ++i)
            dots[i] = fast_exp2(fmaf(dots[i], p.scale * kLog2e, -statistic(i)));
          if (p.dropout) {
            const DropoutMask dropout = dropout_of<true>(p, mine.sequence, head);
#pragma unroll
            for (int i = 0; i < std::size(dots); ++i) {
              if (!dropout.keeps(tile * kTile + P::column_of(i),
                                 mine.own_first + P::row_in(P::slot_of(i))))
                dots[i] = -dots[i];
            }
          }
        } else {
#pragma unroll
          for (int i = 0; i < std::size(dots); ++i)
            dots[i] = fmaf(fmaxf(weights[i], 0), dots[i], -fabsf(weights[i]) * statistic(i));
        }
        weights = {Fragment<P, kTile>::round(dots)};
        weights.write(kept_at(head, tile));
      }
      if (kGradient == Gradient::values && p.dropout)
        weights.each_word([](uint32_t& pair) {
          asm("max.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(0));
        });
      if (kGradient == Gradient::queries)
        weights.each_word([](uint32_t& pair) { pair = movmatrix(pair); });
      weights.fence_registers();
      read_ahead(head + 1, tile);
#pragma unroll
      for (int column = 0; column < kWidth; column += kSlice) {
        issue_accumulate(sums, weights, ring.acquire().first(), 0, column);
        finish(sums);
        ring.release();
      }
    }
  }

  if (kOwnsKeys && farthest >= k.end_tile) {
    each_waiting([](float4& four, float* from) { four = {from[0], from[1], from[2], from[3]}; });
  } else if (kGradient == Gradient::values) {
#pragma unroll
    for (float& sum : sums) sum *= k.dropout_scale;
    k.store<P>(sums, k.to, mine);
  } else {
    k.store_unrotated<P>(sums, k.to, mine);
  }
}

template <Gradient kGradient, int D>
void launch_pass(Gpu& gpu, const WidePass& k) {
  const int skipped = kGradient == Gradient::queries ? k.first_tile : 0;
  const auto grid = [&]<class P>(P) {
    return grid_over<P>(gpu, k.p, k.to.count, (k.end_tile - skipped) * kTile, P::kBytes);
  };
  launch_kernel(gpu, flash_wide<kGradient, D>,
                gpu.is_hopper ? grid(WidePlan<D, true>()) : grid(WidePlan<D, false>()), k);
}

/// One for each kWidth columns of `to`.
template <Gradient kGradient>
void launch_passes(Gpu& gpu, WidePass k, const Heads& to, const Heads& summed,
                   float4* waiting = nullptr, int64_t part_fours = 0) {
  for (int column = 0; column < to.size; column += kWidth, waiting += part_fours) {
    k.to = to.from_column(column);
    k.waiting = waiting;
    k.summed = Source::of(gpu, summed.from_column(column), k.p.batch, kWidth);
    if constexpr (kGradient != Gradient::queries) {
      if (column == 0) {
        to.size <= 256 ? launch_pass<kGradient, 256>(gpu, k) : launch_pass<kGradient, 512>(gpu, k);
        continue;
      }
    }
    launch_pass<kGradient, 0>(gpu, k);
  }
}

}  // namespace

void run_wide(Gpu& gpu, const Backward& backward) {
  const AttentionProblem& p = backward.p;
  const AttentionGradients& d = backward.d;
  const int tiles = ceil_div(p.length, kTile), parts = ceil_div(p.keys.size, kWidth);
  const Band band{int(ceil_div(p.window - 1, kTile)) + 1};
  const int64_t room = std::min(band.before(tiles), int64_t{kKeptTiles} * tiles);
  const int64_t part_fours =
      room < band.before(tiles) ? int64_t{p.batch} * p.keys.count * tiles * kTile * kWidth / 4 : 0;
  const Scratch<uint4> kept(gpu, room * p.batch * p.queries.count * WidePass::kTileFours);
  const Scratch<float4> waiting(gpu, 2 * parts * part_fours);
  const auto source = [&](const Heads& h) { return Source::of(gpu, h, p.batch, kWidth); };
  write_statistics(gpu, backward);

  WidePass k{backward};
  k.band = band;
  k.kept = kept.data();
  for (k.first_tile = 0; k.first_tile < tiles; k.first_tile = k.end_tile) {
    // A block's two tiles of keys start in the same chunk.
    const auto longer = [&] { return std::min(k.end_tile + 2, tiles); };
    while (k.end_tile < tiles && band.before(longer()) - band.before(k.first_tile) <= room)
      k.end_tile = longer();
    // The queries' pass has few blocks, so a chunk ends where each sequence fills the card evenly.
    const int wave = gpu.multiprocessors / p.queries.count * 2;
    if (const int height = k.end_tile - k.first_tile;
        k.end_tile < tiles && 0 < wave && wave < height)
      k.end_tile -= height % wave;
    k.own = p.keys;
    k.scored = source(p.queries);
    launch_passes<Gradient::values>(gpu, k, d.values, d.out, waiting.data(), part_fours);
    k.own = p.values;
    k.scored = source(d.out);
    launch_passes<Gradient::keys>(gpu, k, d.keys, p.queries, waiting.data() + parts * part_fours,
                                  part_fours);
    launch_passes<Gradient::queries>(gpu, k, d.queries, p.keys);
  }
}

}  // namespace backspool::gpu::flash
