// FP8's kernels, plainly and slowly. No CPU gains from FP8: these are the reference on which the
// logic above them is tested where there is no card.

struct Float8Format {
  int mantissa_bits, bias;
  float largest;

  static Float8Format of(DType dtype) {
    return dtype == DType::float8_e5m2 ? Float8Format{2, 15, 57344} : Float8Format{3, 7, 448};
  }

  /// To nearest even, saturating.
  uint8_t encode(float x) const {
    if (std::isnan(x)) return 0x7f;
    const float size = std::min(std::abs(x), largest);
    const int exponent = std::max(size > 0 ? std::ilogb(size) : -bias, 1 - bias);
    const auto units = static_cast<int>(std::nearbyint(std::ldexp(size, mantissa_bits - exponent)));
    return (std::signbit(x) ? 0x80 : 0) | (((exponent + bias - 1) << mantissa_bits) + units);
  }
  float decode(uint8_t bits) const {
    if ((bits & 0x7f) == 0x7f) return std::numeric_limits<float>::quiet_NaN();
    const int exponent = std::max((bits & 0x7f) >> mantissa_bits, 1);
    const int units = (bits & 0x7f) - ((exponent - 1) << mantissa_bits);
    const float size = std::ldexp(static_cast<float>(units), exponent - bias - mantissa_bits);
    return (bits & 0x80) != 0 ? -size : size;
  }
};

void run(const kernel::Quantize& k) {
  const kernel::Float8Target& to = k.to;
  const Float8Format format = Float8Format::of((to.rows ? to.rows : to.transposed).dtype);
  const float step = to.step_for(to.range[0]);
  std::vector<float> x(k.rows * k.columns);
  convert_on_host(k.x, {x.data()}, std::ssize(x));
  float largest = 0;
  for (int64_t i = 0; i < std::ssize(x); ++i) {
    const auto wide = static_cast<float>(BFloat16(x[i]));
    const uint8_t bits = format.encode(wide / step);
    if (to.rows) to.rows.as<uint8_t>()[i] = bits;
    if (to.transposed) to.transposed.as<uint8_t>()[i % k.columns * k.rows + i / k.columns] = bits;
    largest = std::max(largest, std::abs(wide));
  }
  if (to.step != nullptr) *to.step = step;
  if (std::isfinite(largest))
    to.range[0] = std::max(largest, kernel::Float8Target::kDecay * to.range[0]);
}

kernel::Matmul widened_float8(kernel::Matmul k, std::vector<float>& room) {
  room.resize((k.m + k.n) * k.k);
  const auto widen_into = [](In from, float step, float* to, int64_t count) {
    const Float8Format format = Float8Format::of(from.dtype);
    for (int64_t i = 0; i < count; ++i) to[i] = format.decode(from.as<uint8_t>()[i]) * step;
    return In{to};
  };
  k.a = widen_into(k.a, *k.a_step, room.data(), k.m * k.k);
  k.b = widen_into(k.b, *k.b_step, room.data() + k.m * k.k, k.n * k.k);
  k.a_step = k.b_step = nullptr;
  return k;
}

void run(const kernel::QuantizedActivation& k) {
  const int64_t wide = k.hidden * inputs_per_output(k.activation);
  std::vector<float> pre(k.pre.as<float>(), k.pre.as<float>() + k.rows * wide);
  std::vector<float> out(k.rows * k.hidden);
  if (k.dout) std::copy_n(k.dout.as<float>(), out.size(), out.begin());
  with_activation(k.activation, [&](auto kind) {
    for (int64_t r = 0; r < k.rows; ++r) {
      if (k.dout) activate_row_backward<kind>(&pre[r * wide], &out[r * k.hidden], k.hidden);
      if (!k.dout) activate_row<kind>(&pre[r * wide], &out[r * k.hidden], k.hidden);
    }
  });
  if (k.out) std::ranges::copy(out, k.out.as<float>());
  if (k.dpre) std::ranges::copy(pre, k.dpre.as<float>());
  run(kernel::Quantize{{out.data()}, k.narrow_out, k.rows, k.hidden});
  if (k.dout) run(kernel::Quantize{{pre.data()}, k.narrow_dpre, k.rows, wide});
}
