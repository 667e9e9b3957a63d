// The memory of one kernel call, twice: on a device between guards, and on the host in doubles.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "framework/backends/kernels.h"
#include "framework/core/tensor.h"

namespace backspool {

class Arrays {
 public:
  /// With an `offset` of 1, arrays are aligned only to their elements.
  Arrays(Device& device, DType dtype, int64_t offset)
      : type(dtype), device_(device), offset_(offset) {}

  /// Each is of the activation type unless another is named.
  Out random(int64_t count, double deviation = 1, double mean = 0) {
    return random(type, count, deviation, mean);
  }
  Out random(DType dtype, int64_t count, double deviation = 1, double mean = 0);
  /// Starts as NaN, so that an element that is not written shows.
  Out blank(int64_t count) { return blank(type, count); }
  Out blank(DType dtype, int64_t count);
  Out holding(DType dtype, const std::vector<double>& values);
  float* floats(int64_t count) { return blank(DType::float32, count).as<float>(); }
  /// Drawn from `least` up to but not including `end`.
  int32_t* ints(int64_t count, int64_t least, int64_t end);
  /// A float32 gradient that is overwritten or added to.
  Target gradient(int64_t count, bool accumulate);
  Dropout dropout(float rate, int64_t sequences);

  /// The host's copy of the array at a device address; null for null.
  double* at(const void* address) const;
  double* at(In array) const { return at(array.data); }

  /// Runs the reference alone, and gives the device its results, rounded. For making inputs.
  void prepare(const kernel::Any& kernel);
  /// Runs the kernel and its reference, and compares every array. Where the reference leaves NaN,
  /// anything goes. `roundings` is how many a result may have been through.
  void check(const kernel::Any& kernel, double roundings = 1) { check(kernel, kernel, roundings); }
  /// The same for a kernel whose operands are elsewhere or in another form, and one that it equals.
  void check(const kernel::Any& kernel, const kernel::Any& equal, double roundings);

  const DType type;

 private:
  struct Array {
    Tensor whole, inside;
    mutable std::vector<double> values;
  };

  static void upload(const Array& array);

  Device& device_;
  int64_t offset_;
  uint64_t drawn_ = 0;
  std::deque<Array> arrays_;
};

/// What the kernel's contract says, in plain loops.
void run_reference(const kernel::Any& kernel, const Arrays& arrays);

/// `value` as that type would hold it.
double rounded(double value, DType dtype);

}  // namespace backspool
