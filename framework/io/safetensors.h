// The safetensors format: the header's length in 8 bytes, a JSON header, and then the tensors.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "framework/core/dtype.h"
#include "framework/core/shape.h"
#include "framework/io/files.h"

namespace backspool {

/// The files that `<stem>.safetensors.index.json` in `folder` names, or else `<stem>.safetensors`.
/// Refuses a name that leaves the folder.
std::vector<std::string> safetensors_files(const fs::path& folder, const std::string& stem);

/// Those files, mapped, with every tensor's bounds checked.
class SafetensorsReader {
 public:
  struct Entry {
    fs::path path;
    const MappedFile* file = nullptr;
    std::string type;  ///< As the file spells it.
    std::vector<int64_t> sizes;
    std::string_view bytes;
    /// An FP8 matrix has these: a factor for each block of so many rows and columns. So does a
    /// stack in MXFP4, whose `sizes` are then those of its weights.
    const Entry* scales = nullptr;
    std::array<int64_t, 2> block = {};

    /// Refuses a tensor that is not F32, F16 or BF16. The elements may be unaligned. A matrix with
    /// `scales` gives bfloat16, the type that it was made from, and only `floats` reads it.
    DType dtype() const;
    /// At most `count` of its elements, from `first` on.
    std::vector<float> floats(int64_t first = 0, int64_t count = INT32_MAX) const;
    /// Whether both have the same shape and numbers, in whatever types.
    bool equals(const Entry& other) const;
  };

  static constexpr std::string_view kScalesEnding = "_scale_inv";  ///< After a matrix's name.

  SafetensorsReader(const fs::path& folder, const std::string& stem);

  /// Gives one of its matrices more rows, each the mean of those that it has. The files stay as
  /// they are.
  void grow(const Entry& matrix, int64_t rows);

  const fs::path& folder() const { return folder_; }
  const std::map<std::string, Entry>& entries() const { return entries_; }

 private:
  void add_file(const fs::path& path);
  void attach_scales();
  void attach_mxfp4_scales();

  fs::path folder_;
  std::deque<MappedFile> files_;
  std::map<std::string, Entry> entries_;
  std::deque<std::string> grown_;
};

/// Lays tensors out in one file, or in shards with an index. Any number of processes may then
/// write parts of them, in any order.
class SafetensorsWriter {
 public:
  static constexpr int64_t kShardBytes = 5'000'000'000;

  struct Declaration {
    Shape shape;
    DType dtype;
  };
  /// A tensor of any type and rank, which is written with the headers. Other processes may leave
  /// its `bytes` empty.
  struct Verbatim {
    std::string name, type;
    std::vector<int64_t> sizes;
    int64_t byte_count = 0;
    std::string bytes;
  };

  SafetensorsWriter(const fs::path& folder, const std::string& stem,
                    const std::map<std::string, Declaration>& tensors,
                    std::span<const Verbatim> verbatim = {}, int64_t shard_bytes = kShardBytes);

  /// One process calls this. What is never written reads as zeros.
  void write_headers() const;
  /// Elements `first` to `first + count` of a tensor.
  void write(const std::string& name, int64_t first, const void* elements, int64_t count) const;
  void sync() const;

 private:
  struct Shard {
    File file;
    std::string header;
    int64_t data_bytes;
  };
  struct Place {
    size_t shard;
    int64_t offset;
    int64_t element_bytes;
  };

  fs::path index_path_;
  std::span<const Verbatim> verbatim_;
  std::vector<Shard> shards_;
  std::map<std::string, Place> places_;
};

}  // namespace backspool
