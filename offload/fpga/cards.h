// FPGA cards as updaters. The code that talks to XRT is a plug-in.
#pragma once

#include <string>
#include <vector>

#include "offload/parts.h"

namespace backspool::offload {

using Updaters = std::vector<std::unique_ptr<Updater>>;

/// A kernel's name in an xclbin, such as "adam" or "topk_sgd".
std::string kernel_name(UpdateRule rule, bool is_sparse);

/// The binary in ~/bins that has the kernel's name, or else Adam's, which may hold the others too.
std::string usual_xclbin(UpdateRule rule, bool is_sparse);

/// A binary for the cards, or "emulated" for the software device.
class Xclbin {
 public:
  /// Refuses a missing file, and a machine without XRT.
  explicit Xclbin(const std::string& name);

  const std::vector<std::string>& kernels() const { return kernels_; }
  /// Updater i is on card i % cards, and each card has two, so that one's transfers overlap the
  /// other's kernel. Refuses a machine with no card.
  Updaters open(const std::string& kernel) const;

 private:
  std::string path_;
  std::vector<std::string> kernels_;
};

/// Why this machine cannot use a card; empty if it can.
std::string why_no_cards();

struct XrtPlugin {
  int (*count_cards)();
  std::vector<std::string> (*kernels_in)(const std::string& xclbin);
  std::unique_ptr<Updater> (*open)(int card, const std::string& xclbin, const std::string& kernel);
};

}  // namespace backspool::offload
