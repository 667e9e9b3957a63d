// What `Engine` needs for products in bfloat16, on x86 with AVX-512 BF16.
#pragma once

#include "framework/backends/cpu/panels/engine.h"

namespace backspool::cpu::panels {

/// Rounds at most kBand lines into a band.
void round_band(const Lines& x, char* to);
/// Rounds at most kWidth lines into a panel.
void round_panel(const Lines& weights, char* to);
/// Turns steps of a q8_0 or q4_0 panel into bfloat16 ones.
void expand_blocks(In panel, int64_t steps, char* to);

/// Whether the processor has AMX and the system lets this process use it, which this asks for.
bool can_use_amx();
/// It reads up to kBand steps of a row past the last band.
void multiply_with_amx(const Job& job);

}  // namespace backspool::cpu::panels
