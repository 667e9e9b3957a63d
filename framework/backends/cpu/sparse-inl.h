// The kernels of top-k gradient compression.

void run(const kernel::Histogram& k) {
  constexpr uint32_t kBins = kernel::Histogram::kBins;
  uint64_t* counts = k.counts;
#pragma omp parallel for reduction(+ : counts[:kBins]) if (k.count > 65536)
  for (int64_t i = 0; i < k.count; ++i) {
    const uint32_t bin = k.bin_of(std::bit_cast<uint32_t>(k.x[i]));
    if (bin < kBins) ++counts[bin];
  }
}

void run(const kernel::Sparsify& k) {
  parallel_runs(k.count, [&](int64_t first, int64_t count) {
    each_vector(count, [&](auto i) {
      const V x = i.load(k.held + first);
      const auto leaves = hn::Abs(x) >= splat(k.threshold);
      i.store(hn::IfThenElseZero(leaves, x), k.out + first);
      i.store(hn::IfThenZeroElse(leaves, x), k.held + first);
    });
  });
}

void run(const kernel::Compact& k) {
  parallel_for(ceil_div(k.count, k.chunk), k.chunk, [&](int64_t chunk) {
    const float* x = k.x + chunk * k.chunk;
    int32_t found = 0;
    for (uint32_t i = 0; i < std::min(k.chunk, k.count - chunk * k.chunk); ++i) {
      if (x[i] == 0) continue;
      if (k.entries != nullptr) k.entries[k.starts[chunk] + found] = {i, x[i]};
      ++found;
    }
    if (k.counts != nullptr) k.counts[chunk] = found;
  });
}
