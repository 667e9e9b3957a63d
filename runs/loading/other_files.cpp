#include "runs/loading/other_files.h"

#include <algorithm>
#include <array>

#include "framework/core/reporting.h"
#include "framework/io/model_files.h"

namespace backspool {

std::map<std::string, std::string> read_other_files(const fs::path& folder) {
  constexpr int64_t kLargest = 64 << 20;
  constexpr std::array kOwn = {"config.json",  "generation_config.json", "adapter_config.json",
                               "trainer.json", "backspool.json",         kProcessorTemplate};
  constexpr std::array kWeights = {".safetensors", ".index.json", ".bin", ".pt", ".pth", ".gguf"};
  std::map<std::string, std::string> files;
  for (const fs::directory_entry& file : fs::directory_iterator(folder)) {
    const std::string name = file.path().filename();
    if (!file.is_regular_file() || name.starts_with('.') || std::ranges::count(kOwn, name) > 0 ||
        std::ranges::count(kTokenizerFiles, name) > 0 ||
        std::ranges::any_of(kWeights, [&](const char* ending) { return name.ends_with(ending); }))
      continue;
    if (file.file_size() <= kLargest) {
      files[name] = read_file(file.path());
    } else {
      note_once(fmt::format("note: {} is over {}, so it is not saved with the model",
                            file.path().string(), format_bytes(kLargest)));
    }
  }
  return files;
}

}  // namespace backspool
