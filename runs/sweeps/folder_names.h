#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "runs/training/config.h"

namespace backspool {

/// Gives each run of a sweep a folder of its own, and the same one each time.
class FolderNames {
 public:
  explicit FolderNames(fs::path out_dir) : out_dir_(std::move(out_dir)) {}

  /// `swept` has the run's own value of each swept key, as it was written. The name is
  /// `<key><value>,...`, with a hash where another value is spelled alike.
  std::string take(const Settings& swept, const TrainConfig& config);

 private:
  fs::path out_dir_;
  std::set<std::string> taken_;  ///< In lower case, as some file systems see them.
  std::set<std::string> seen_;
  std::optional<std::map<std::string, std::string>> begun_;
};

}  // namespace backspool
