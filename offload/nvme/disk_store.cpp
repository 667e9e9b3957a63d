#include "offload/nvme/disk_store.h"

#include <fcntl.h>

#include <atomic>
#include <cstring>
#include <random>

#include "framework/core/error.h"
#include "framework/core/reporting.h"
#include "framework/io/files.h"

namespace backspool::offload {
namespace {

File reserve_in(const fs::path& folder, int64_t bytes) {
  make_folder(folder);
  File file = File::create(folder / fmt::format("offload-{:08x}.state", std::random_device()()));
  fs::remove(file.path());
  if (const int error = posix_fallocate(file.descriptor(), 0, std::max<int64_t>(bytes, 1))) {
    refuse("the optimizer's state needs {} in {}: {}; make room, or change offload_dirs",
           format_bytes(bytes), folder.string(), std::strerror(error));
  }
  if (fcntl(file.descriptor(), F_SETFL, O_DIRECT) != 0) {
    note("note: {} has no direct I/O, so the optimizer's state goes through the page cache",
         folder.string());
  }
  return file;
}

class DiskStore final : public StateStore {
 public:
  DiskStore(const std::vector<Chunk>& chunks, const std::vector<fs::path>& folders) {
    std::vector<int64_t> floats(folders.size());
    for (const Chunk& chunk : chunks) {
      int64_t& used = floats[chunk.index % folders.size()];
      starts_.push_back(std::exchange(used, used + chunk.record_floats()));
    }
    for (size_t i = 0; i < folders.size(); ++i)
      files_.push_back(reserve_in(folders[i], 4 * floats[i]));
  }

  void visit(const Chunk& chunk, int64_t first, int64_t count, bool changes, float* buffer,
             const std::function<void(float*)>& use) override {
    const File& file = files_[chunk.index % files_.size()];
    const int64_t lead = first % Chunk::kPageFloats;
    const int64_t offset = 4 * (starts_[chunk.index] + first - lead);
    const int64_t bytes = 4 * round_up(lead + count, Chunk::kPageFloats);
    try {
      file.read_at(offset, buffer, bytes);
    } catch (const InputError& error) {  // Our own file: this is a failure, not bad input.
      fail("{}", error.what());
    }
    use(buffer + lead);
    if (changes) file.write_at(offset, buffer, bytes);
    moved_ += changes ? 2 * bytes : bytes;
  }

  int64_t bytes_moved() const override { return moved_; }

 private:
  std::vector<File> files_;
  std::vector<int64_t> starts_;
  std::atomic<int64_t> moved_ = 0;
};

}  // namespace

std::unique_ptr<StateStore> keep_on_disk(const std::vector<Chunk>& chunks,
                                         const std::vector<fs::path>& folders) {
  return std::make_unique<DiskStore>(chunks, folders);
}

}  // namespace backspool::offload
