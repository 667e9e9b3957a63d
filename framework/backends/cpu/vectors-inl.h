// What all CPU kernels are written in: vectors, loops over them and over threads, and exp.

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Words = hn::RebindToUnsigned<Floats>;
using V = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);
constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE V splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE V fma(V a, V b, V c) { return hn::MulAdd(a, b, c); }
HWY_INLINE float sum_of(V v) { return hn::GetLane(hn::SumOfLanes(kFloats, v)); }
HWY_INLINE float max_of(V v) { return hn::GetLane(hn::MaxOfLanes(kFloats, v)); }

HWY_INLINE V widen(const float* from) { return hn::LoadU(kFloats, from); }
HWY_INLINE V widen(const BFloat16* from) {
  const auto bits = hn::LoadU(hn::Rebind<uint16_t, Floats>(), &from->bits);
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::PromoteTo(Words(), bits)));
}
HWY_INLINE V widen(const Float16* from) {
  const hn::Rebind<hwy::float16_t, Floats> halves;
  return hn::PromoteTo(kFloats, hn::LoadU(halves, reinterpret_cast<const hwy::float16_t*>(from)));
}

/// One vector's worth of every array that a loop walks.
struct WholeVector {
  int64_t at;

  template <class T>
  HWY_INLINE V load(const T* array) const {
    return widen(array + at);
  }
  HWY_INLINE void store(V v, float* array) const { hn::StoreU(v, kFloats, array + at); }
  /// `v` where the arrays have elements, and `outside` beyond their end.
  HWY_INLINE static V inside(V v, float /*outside*/ = 0) { return v; }
};

/// The same at the ragged end. Lanes beyond it load as zeros.
struct LastVector {
  int64_t at, count;

  template <class T>
  HWY_INLINE V load(const T* array) const {
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
    if constexpr (std::is_same_v<T, float>) {
      return hn::MaskedLoad(hn::FirstN(kFloats, count), kFloats, array + at);
    }
#endif
    T padded[kLanes] = {};
    std::memcpy(padded, array + at, count * sizeof(T));
    return widen(padded);
  }
  HWY_INLINE void store(V v, float* array) const {
#if HWY_TARGET == HWY_AVX3
    hn::BlendedStore(v, hn::FirstN(kFloats, count), kFloats, array + at);
#else
    float padded[kLanes];
    hn::StoreU(v, kFloats, padded);
    std::memcpy(array + at, padded, count * sizeof(float));
#endif
  }
  HWY_INLINE V inside(V v, float outside = 0) const {
    return hn::IfThenElse(hn::FirstN(kFloats, count), v, splat(outside));
  }
};

/// Calls `body` with each WholeVector of `count` elements, and then with the LastVector, if any.
template <class Body>
HWY_INLINE void each_vector(int64_t count, Body body) {
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) body(WholeVector{at});
  if (at < count) body(LastVector{at, count - at});
}

/// An exception that left an OpenMP region would end the process. This carries the first one out.
class FirstFailure {
 public:
  template <class Body>
  HWY_INLINE void guard(Body& body, int64_t i) {
    try {
      body(i);
    } catch (...) {
      if (!has_failed_.exchange(true)) error_ = std::current_exception();
    }
  }
  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr error_;
};

constexpr int64_t kLeastShared = 16384;

/// Calls `body(i)` for each i below `count`, on all threads if that is worth waking them. `cost` is
/// about how many elements one call touches.
template <class Body>
void parallel_for(int64_t count, int64_t cost, Body body) {
  FirstFailure failure;
#pragma omp parallel for schedule(static) if (count > 1 && count * cost > kLeastShared)
  for (int64_t i = 0; i < count; ++i) failure.guard(body, i);
  failure.rethrow();
}

/// The same for calls that may take unequal times. Each thread starts on the share that
/// `parallel_for` would give it, which its cache may still hold, and then helps the others.
template <class Body>
void parallel_tasks(int64_t count, Body body, bool is_worth_sharing = true) {
  struct alignas(64) Taken {
    std::atomic<int64_t> count = 0;
  };
  const int64_t shares = std::clamp<int64_t>(count, 1, omp_get_max_threads());
  std::vector<Taken> taken(shares);
  FirstFailure failure;
#pragma omp parallel if (count > 1 && is_worth_sharing)
  for (int64_t turn = 0; turn < shares; ++turn) {
    const int64_t share = (omp_get_thread_num() + turn) % shares;
    const int64_t first = count * share / shares, size = count * (share + 1) / shares - first;
    for (int64_t i = 0; taken[share].count < size && (i = taken[share].count++) < size;)
      failure.guard(body, first + i);
  }
  failure.rethrow();
}

constexpr int64_t kRun = 8192;

/// Calls `body(first, count)` for runs of kRun elements. The cuts never depend on the threads.
template <class Body>
void parallel_runs(int64_t count, Body body) {
  parallel_for(ceil_div(count, kRun), kRun,
               [&](int64_t i) { body(i * kRun, std::min(kRun, count - i * kRun)); });
}

/// e^x to about one unit in the last place. Below e^-60 it is 0, which keeps subnormal numbers,
/// a hundred times slower on some processors, out of the products that follow.
HWY_INLINE V exp(V x) {
  const V bounded = hn::IfThenElse(x > splat(88), splat(88), x);
  const V magic = splat(12583039.0F);  // 1.5 * 2^23 + 127: the sum's low bits are 2^n's exponent.
  const V shifted = fma(bounded, splat(std::numbers::log2e_v<float>), magic);
  const V n = shifted - magic;
  const V r = fma(n, splat(2.12194440e-4F), fma(n, splat(-0.693359375F), bounded));
  V series = fma(splat(1.0F / 5040), r, splat(1.0F / 720));
  series = fma(series, r, splat(1.0F / 120));
  series = fma(series, r, splat(1.0F / 24));
  series = fma(series, r, splat(1.0F / 6));
  series = fma(series, r, splat(0.5F));
  series = fma(fma(series, r, splat(1)), r, splat(1));
  const V power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(Words(), shifted)));
  return hn::IfThenZeroElse(x < splat(-60), series * power);
}

HWY_INLINE V sigmoid(V x) {
  return hn::IfThenZeroElse(x < splat(-60), splat(1) / (splat(1) + exp(hn::Neg(x))));
}

/// One stream of a dropout mask, a vector at a time. It mirrors `Dropout::keeps`.
class DropoutStream {
 public:
  /// Starts at element `first`.
  DropoutStream(const Dropout& dropout, int64_t sequence, int64_t head, int64_t first)
      : threshold_(dropout.threshold()),
        scale_(dropout.scale()),
        start_(dropout.stream(sequence, head) + static_cast<uint32_t>(first) * Dropout::kStride) {}

  /// Drops and scales the elements from `at` on.
  HWY_INLINE V apply(V v, int64_t at) const {
    const Words words;
    const auto x = hn::Iota(words, 0) * hn::Set(words, Dropout::kStride) +
                   hn::Set(words, start_ + static_cast<uint32_t>(at) * Dropout::kStride);
    const auto hash = hn::Xor(x, hn::ShiftRight<15>(x)) * hn::Set(words, Dropout::kMultiplier);
    const auto dropped = hn::RebindMask(kFloats, hash < hn::Set(words, threshold_));
    return hn::IfThenZeroElse(dropped, v * splat(scale_));
  }

 private:
  uint32_t threshold_;
  float scale_;
  uint32_t start_;
};
