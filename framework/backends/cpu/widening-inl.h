// Quantised weights as the float32 that they stand for, a few rows at a time. QLoRA multiplies them
// so, since its gradients must be those of the dequantised model.

/// Stands for any type of blocks where a template wants the weights' type.
struct Blocks {};

/// As a float32's exponent and fraction, the three bits are right but for the two smallest sizes.
HWY_INLINE V widen_e2m1(hn::Vec<hn::RebindToSigned<Floats>> bits) {
  const hn::RebindToSigned<Floats> ints;
  const V size =
      hn::BitCast(kFloats, hn::ShiftLeft<22>(bits & hn::Set(ints, 7)) + hn::Set(ints, 126 << 23));
  return hn::CopySign(hn::Min(size, size + size - splat(1)),
                      hn::BitCast(kFloats, hn::ShiftLeft<28>(bits)));
}

/// Widens the blocks of one row that cover `columns`.
void widen_blocks(In matrix, int64_t width, int64_t row, Range columns, float* to) {
  const hn::RebindToSigned<Floats> ints;
  const int64_t first = columns.first / kBlockWidth, end = ceil_div(columns.end, kBlockWidth);
  const auto widen_all = [&]<class Block>(const Block* blocks) {
    for (int64_t b = first; b < end; ++b) {
      const Block& block = blocks[row * (width / kBlockWidth) + b];
      constexpr bool kIsMx = std::is_same_v<Block, BlockMx>;
      using Scale = std::conditional_t<kIsMx, BFloat16, Float16>;
      const V scale = splat(static_cast<float>(std::bit_cast<Scale>(block.scale)));
      const auto put = [&](int64_t i, auto levels) {
        hn::StoreU(scale * (kIsMx ? widen_e2m1(levels) : hn::ConvertTo(kFloats, levels)), kFloats,
                   to + (b - first) * kBlockWidth + i);
      };
      if constexpr (std::is_same_v<Block, BlockQ8>) {
        for (int64_t i = 0; i < kBlockWidth; i += kLanes)
          put(i, hn::PromoteTo(ints, hn::LoadU(hn::Rebind<int8_t, Floats>(), block.levels + i)));
      } else {
        for (int64_t i = 0; i < kBlockWidth / 2; i += kLanes) {
          const auto bytes =
              hn::PromoteTo(ints, hn::LoadU(hn::Rebind<uint8_t, Floats>(), block.nibbles + i));
          const auto zero = hn::Set(ints, kIsMx ? 0 : 8);
          put(i, (bytes & hn::Set(ints, 15)) - zero);
          put(i + kBlockWidth / 2, hn::ShiftRight<4>(bytes) - zero);
        }
      }
    }
  };
  if (matrix.dtype == DType::mxfp4) return widen_all(matrix.as<BlockMx>());
  matrix.dtype == DType::q8_0 ? widen_all(matrix.as<BlockQ8>()) : widen_all(matrix.as<BlockQ4>());
}

/// The same for some rows, into memory that lasts until this thread calls again.
Left widen_rows(In matrix, int64_t width, Range rows, Range columns) {
  thread_local std::vector<float> room;
  const int64_t stride = round_up(columns.count(), kBlockWidth) + 2 * kBlockWidth;
  room.resize(std::max<size_t>(room.size(), rows.count() * stride));
  for (int64_t r = 0; r < rows.count(); ++r)
    widen_blocks(matrix, width, rows.first + r, columns, room.data() + r * stride);
  return {room.data() + columns.first % kBlockWidth, stride};
}

/// The same as `pack` or `pack_transposed`, from blocks.
Right pack_blocks(const kernel::Matmul& k, Range depth, Range columns, float* to) {
  const int64_t count = depth.count();
  if (k.b_transposed) {
    for (int64_t j = 0; j < columns.count(); j += kPanel) {
      const Range outputs = Range{j, j + kPanel}.shifted(columns.first).within(columns);
      const Left wide = widen_rows(k.b, k.k, outputs, depth);
      pack_transposed(wide.data, wide.row, count, outputs.count(), to + j * count);
    }
  } else {
    for (int64_t p = 0; p < count; ++p) {
      const float* row = widen_rows(k.b, k.n, Range{p, p + 1}.shifted(depth.first), columns).data;
      each_vector(columns.count(), [&](auto j) {
        hn::StoreU(j.load(row), kFloats, to + (j.at / kPanel * count + p) * kPanel + j.at % kPanel);
      });
    }
  }
  return {to, kPanel, count * kPanel};
}
