#pragma once

#include <string>
#include <vector>

#include "framework/backends/backend.h"

namespace backspool {

/// Times every kernel that a device runs while this lives. Replays run eagerly meanwhile.
class Profile {
 public:
  struct Row {
    std::string kernel;  ///< With the shape, for a product.
    int64_t calls = 0;
    double seconds = 0;
    double flops = 0, bytes = 0;  ///< The least that the work needs; one of them is 0.
  };

  explicit Profile(Device& device);
  Profile(const Profile&) = delete;
  Profile& operator=(const Profile&) = delete;
  ~Profile();

  /// Waits for the device. The slowest comes first.
  std::vector<Row> rows() const;

 private:
  struct Call {
    Row work;
    std::unique_ptr<Event> begin, end;
  };

  Backend& backend_;
  std::shared_ptr<void> no_graphs_;
  std::vector<Call> calls_;
};

}  // namespace backspool
