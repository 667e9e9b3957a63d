// LoRA's contracts, by the dense matrices that they stand for.
#include "tests/kernels/reference.h"

namespace backspool {
namespace {

using Part = kernel::Diagonal::Part;

/// Calls `body(part's number, output, column, index in the part)` for each element of each part.
template <class Body>
void for_each_element(const kernel::Diagonal& up, Body body) {
  for (int p = 0; p < up.count; ++p) {
    const Part& part = up.parts[p];
    for (int64_t i = 0; i < int64_t{part.outputs} * part.rank; ++i)
      body(p, part.first_output + i / part.rank, part.first_rank + i % part.rank, i);
  }
}

}  // namespace

Doubles term_of(const kernel::LowRank& term, int64_t rows, int64_t outputs, const Arrays& m) {
  const kernel::Diagonal& up = term.right;
  const double* left = m.at(term.left);
  Doubles c(rows * outputs);
  for_each_element(up, [&](int p, int64_t output, int64_t column, int64_t i) {
    const double weight =
        m.at(up.parts[p].matrix)[term.is_backward ? column * outputs + output : i];
    for (int64_t r = 0; r < rows; ++r)
      c[r * outputs + output] += left[r * up.rank + column] * weight;
  });
  return c;
}

void run_reference(const kernel::AdapterDown& k, const Arrays& m) {
  const kernel::Diagonal& up = k.up;
  for (int64_t r = 0; r < k.rows; ++r) {
    const int64_t slot = up.ids != nullptr ? std::lround(m.at(up.ids)[r]) : 0;
    for (int64_t p = 0; p < up.count; ++p) {
      const Part& part = up.parts[p];
      for (int64_t i = 0, column = part.first_rank; i < part.rank; ++i, ++column) {
        double& u = m.at(k.u)[r * up.rank + column] = 0;
        if (i / (part.rank / up.slots) != slot) continue;
        u = dot(m.at(k.x) + r * k.inputs, m.at(k.down) + column * k.inputs, k.inputs) *
            (up.ids != nullptr ? m.at(up.slot_scales)[p * up.slots + slot] : part.scale);
      }
    }
  }
}

void run_reference(const kernel::AdapterUpBackward& k, const Arrays& m) {
  const int64_t rank = k.up.rank;
  const double *dy = m.at(k.dy), *u = m.at(k.u);
  double* du = m.at(k.du);
  std::fill_n(du, k.rows * rank, 0);
  for_each_element(k.up, [&](int p, int64_t output, int64_t column, int64_t i) {
    const double weight = k.up.parts[p].scale * m.at(k.up.parts[p].matrix)[i];
    double sum = 0;
    for (int64_t r = 0; r < k.rows; ++r) {
      du[r * rank + column] += dy[r * k.outputs + output] * weight;
      sum += dy[r * k.outputs + output] * u[r * rank + column];
    }
    if (double* dpart = m.at(k.dparts[p])) dpart[i] = sum + (k.dparts[p].accumulate ? dpart[i] : 0);
  });
}

}  // namespace backspool
