// The folder that a run writes into, whatever happens to its name.
#pragma once

#include <functional>
#include <string>

#include "framework/io/files.h"

namespace backspool {

/// An open folder. A run follows it through a rename, so that it never writes into another's
/// folder that has taken the name.
class OutDir {
 public:
  explicit OutDir(fs::path name);
  OutDir(const OutDir&) = delete;
  OutDir& operator=(const OutDir&) = delete;
  ~OutDir();

  /// As `replace_checkpoint`, on every rank. If the folder has been removed, this makes another.
  void save(const char* checkpoint, const std::function<void(const fs::path&)>& write);
  /// Calls `write` with the path of a file, unless the folder has been removed.
  void update(const char* file, const std::function<void(const fs::path&)>& write) const;

 private:
  void open(const fs::path& folder);
  void replace_if_removed();
  bool is_removed() const;
  /// Calls `work` with a path that no rename changes, and keeps that path out of its errors.
  void within(const std::function<void(const fs::path&)>& work) const;

  fs::path name_;
  int descriptor_ = -1;
};

}  // namespace backspool
