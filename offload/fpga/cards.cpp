#include "offload/fpga/cards.h"

#include <algorithm>
#include <cstdlib>

#include "framework/core/error.h"
#include "framework/core/plugins.h"
#include "framework/io/files.h"

namespace backspool::offload {
namespace {

const XrtPlugin& xrt() {
  try {
    return load_plugin<XrtPlugin>("xrt");
  } catch (const Error& error) {
    refuse("XRT cannot be loaded: {}", error.what());
  }
}

/// Points XRT at the software device, before it is loaded, and returns that device's binary.
fs::path start_emulator() {
  xrt();
  const fs::path root = find_plugin("xrt").parent_path() / "emulator";
  if (!fs::exists(root / "kernels.xclbin"))
    refuse("this build has no emulated card, which needs XRT 2.13");
  setenv("XILINX_XRT", root.c_str(), 1);
  setenv("XRT_INI_PATH", (root / "xrt.ini").c_str(), 1);
  setenv("XCL_EMULATION_MODE", "sw_emu", 1);
  return root / "kernels.xclbin";
}

}  // namespace

std::string kernel_name(UpdateRule rule, bool is_sparse) {
  const std::string prefix = is_sparse ? "topk_" : "";
  switch (rule) {
    case UpdateRule::adamw:
      return prefix + "adam";
    case UpdateRule::sgd:
      return prefix + "sgd";
    case UpdateRule::adagrad:
      return prefix + "adagrad";
  }
  __builtin_unreachable();
}

std::string usual_xclbin(UpdateRule rule, bool is_sparse) {
  const auto named_for = [&](UpdateRule of) {
    return "~/bins/" + kernel_name(of, is_sparse) + ".xclbin";
  };
  return named_for(is_present(expand_home(named_for(rule))) ? rule : UpdateRule::adamw);
}

std::string why_no_cards() {
  try {
    return xrt().count_cards() > 0 ? "" : "XRT finds no FPGA card";
  } catch (const InputError& error) {
    return error.what();
  }
}

Xclbin::Xclbin(const std::string& name)
    : path_(name == "emulated" ? start_emulator() : expand_home(name)) {
  if (const std::string why = why_no_cards(); !why.empty())
    refuse("cannot run {}: {}; to try without a card, name emulated as the xclbin", path_, why);
  if (!fs::is_regular_file(path_))
    refuse("the xclbin {} does not exist; build it with Vitis", path_);
  kernels_ = xrt().kernels_in(path_);
}

Updaters Xclbin::open(const std::string& kernel) const {
  if (std::ranges::count(kernels_, kernel) == 0)
    refuse("the xclbin {} has no kernel {}; choose another", path_, kernel);
  const int cards = xrt().count_cards();
  Updaters updaters(2 * cards);
  for (int i = 0; i < 2 * cards; ++i) updaters[i] = xrt().open(i % cards, path_, kernel);
  return updaters;
}

}  // namespace backspool::offload
