// A run's metrics as TensorBoard's events.
#pragma once

#include <string_view>

#include "framework/io/files.h"

namespace backspool {

/// Mirrors a run's metrics.jsonl, with an event for each line.
class EventWriter {
 public:
  /// Removes the event files that we wrote in a folder.
  static void clear(const fs::path& out_dir);

  /// Replaces them with one that has the lines so far, each with the time that it had. So what a
  /// resume cuts from the log is gone here too, and a TensorBoard that is running starts over.
  explicit EventWriter(const fs::path& out_dir);

  void write(std::string_view metrics_line) const;

 private:
  File file_;
};

}  // namespace backspool
