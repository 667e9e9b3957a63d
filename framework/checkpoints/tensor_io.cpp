#include "framework/checkpoints/tensor_io.h"

#include <algorithm>
#include <cstring>

namespace backspool {
namespace {

/// A rectangle on its way to or from a file, in the order that gives the longest runs there.
class Staging {
 public:
  Staging(const StoredTensor& tensor, Range rows, Range columns)
      : step_(tensor.layout.step), width_(columns.count()), starts_(rows.count()) {
    const auto& start = tensor.layout.start;
    for (int64_t r = rows.first; r < rows.end; ++r)
      starts_[r - rows.first] = (start ? start(r) : r * tensor.width()) + columns.first * step_;
    first_ = std::ranges::min(starts_);
    is_one_run_ = std::ranges::max(starts_) + (width_ - 1) * step_ - first_ == count() - 1;
    keeps_order_ = step_ == 1 && (!is_one_run_ || std::ranges::is_sorted(starts_));
  }

  int64_t count() const { return std::ssize(starts_) * width_; }
  bool keeps_order() const { return keeps_order_; }

  /// Calls `body(index here, index in the file, count)`.
  void for_each_run(const std::function<void(int64_t, int64_t, int64_t)>& body) const {
    if (is_one_run_) return body(0, first_, count());
    const int64_t length = step_ == 1 ? width_ : 1;
    int64_t done = 0;
    Range run{starts_[0], starts_[0]};
    for (int64_t c = 0; c < width_; c += length) {
      for (const int64_t start : starts_) {
        if (const int64_t index = start + c * step_; index != run.end) {
          body(done, run.first, run.count());
          done += run.count();
          run = {index, index};
        }
        run.end += length;
      }
    }
    body(done, run.first, run.count());
  }

  /// From the parameter's order to this one, or back.
  std::vector<float> reordered(const std::vector<float>& values, bool is_back) const {
    constexpr int64_t kBand = 16;  // Neighbouring rows tend to share cache lines.
    const int64_t height = std::ssize(starts_);
    std::vector<float> result(count());
    for (int64_t top = 0; top < height; top += kBand) {
      for (int64_t c = 0; c < width_; ++c) {
        for (int64_t r = top; r < std::min(top + kBand, height); ++r) {
          const int64_t ours = r * width_ + c;
          const int64_t staged = is_one_run_ ? starts_[r] - first_ + c * step_ : c * height + r;
          result[is_back ? ours : staged] = values[is_back ? staged : ours];
        }
      }
    }
    return result;
  }

 private:
  int64_t step_, width_;
  std::vector<int64_t> starts_;
  int64_t first_;
  bool is_one_run_, keeps_order_;
};

std::vector<float> as_floats(In values, int64_t count) {
  std::vector<float> floats(count);
  convert_on_host(values, {floats.data()}, count);
  return floats;
}

In read_rectangle(const SafetensorsReader::Entry& entry, const Staging& staging,
                  std::vector<float>& room) {
  const DType dtype = entry.scales != nullptr ? DType::float32 : entry.dtype();
  const int64_t size = size_of(dtype);
  room.resize(staging.count());
  staging.for_each_run([&](int64_t at, int64_t index, int64_t count) {
    if (entry.scales != nullptr) {
      std::ranges::copy(entry.floats(index, count), &room[at]);
    } else {
      entry.bytes.copy(reinterpret_cast<char*>(room.data()) + at * size, count * size,
                       index * size);
    }
  });
  entry.file->release_pages();
  if (staging.keeps_order()) return {room.data(), dtype};
  room = staging.reordered(as_floats({room.data(), dtype}, staging.count()), true);
  return {room.data()};
}

}  // namespace

TensorReader::TensorReader(const TensorFinder& finder, const StoredTensor& tensor) {
  for (StoredTensor& part : finder.parts_of(tensor)) {
    const SafetensorsReader::Entry* entry = &finder.entry_of(part);
    part.first_row -= tensor.first_row;
    parts_.push_back({std::move(part), entry});
  }
}

In TensorReader::read(Range rows, Range columns, std::vector<float>& room) const {
  if (parts_.size() == 1)
    return read_rectangle(*parts_[0].entry, Staging(parts_[0].tensor, rows, columns), room);
  room.resize(rows.count() * columns.count());
  std::vector<float> piece;
  for (const auto& [tensor, entry] : parts_) {
    const Range own = rows.within(tensor.rows());
    if (own.count() == 0) continue;
    const Staging staging(tensor, own.shifted(-tensor.first_row), columns);
    convert_on_host(read_rectangle(*entry, staging, piece),
                    {&room[(own.first - rows.first) * columns.count()]}, staging.count());
  }
  return {room.data()};
}

std::vector<float> TensorReader::floats(Range rows) const {
  const int64_t width = parts_[0].tensor.width();
  std::vector<float> room;
  const In values = read(rows, {0, width}, room);
  if (values.dtype == DType::float32) return room;
  return as_floats(values, rows.count() * width);
}

std::vector<const SafetensorsReader::Entry*> TensorReader::entries() const {
  std::vector<const SafetensorsReader::Entry*> all(parts_.size());
  std::ranges::transform(parts_, all.begin(), &Part::entry);
  return all;
}

std::vector<float> in_file_order(const StoredTensor& tensor, const std::vector<float>& values) {
  const Staging staging(tensor, {0, tensor.height()}, {0, tensor.width()});
  return staging.keeps_order() ? values : staging.reordered(values, false);
}

void write_rectangle(const SafetensorsWriter& writer, const std::string& name,
                     const StoredTensor& tensor, Range rows, Range columns,
                     const std::vector<float>& values, DType dtype) {
  const Staging staging(tensor, rows, columns);
  const std::vector<float> moved =
      staging.keeps_order() ? std::vector<float>() : staging.reordered(values, false);
  std::vector<char> bytes(bytes_of(dtype, staging.count()));
  convert_on_host({(moved.empty() ? values : moved).data()}, {bytes.data(), dtype},
                  staging.count());
  staging.for_each_run([&](int64_t at, int64_t index, int64_t count) {
    writer.write(name, index, &bytes[bytes_of(dtype, at)], count);
  });
}

}  // namespace backspool
