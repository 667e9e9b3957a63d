#include "framework/data/token_file.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>

#include "framework/core/reporting.h"
#include "framework/data/sniffing.h"
#include "framework/io/byte_reader.h"
#include "framework/tokenizer/tokenizer.h"

namespace backspool {
namespace {

constexpr int32_t kNarrowMagic = 20240520, kWideMagic = 20240801;
constexpr int32_t kNarrowVersion = 1, kWideVersion = 7;
constexpr int64_t kBlockTokens = 2048, kScannedAtOnce = 32 * kBlockTokens;

struct Header {
  int32_t magic, version, count;
  int32_t reserved;
  uint64_t fingerprint;  ///< Our addition, in words that llm.c leaves 0.
  std::array<int32_t, 250> unused;
};
static_assert(sizeof(Header) == 1024);

/// Whether ids are the low and high halves of ids twice as wide: every second one is 0, or is tiny
/// among others that are not.
bool are_halves(std::span<const int32_t> ids) {
  std::array<uint32_t, 2> largest{};
  for (size_t i = 0; i < ids.size(); ++i)
    largest[i % 2] = std::max<uint32_t>(largest[i % 2], ids[i]);
  const auto [low, high] = largest;
  return ids.size() >= 8 && ids.size() % 2 == 0 &&
         (high == 0 ? low > 0 : ids.size() >= 64 && high < 16 && low >= 1024);
}

void check_width(const DataFile& file, std::span<const int32_t> ids) {
  const bool is_guess = file.format == DataFormat::tokens;
  if (file.format == DataFormat::uint16 || !are_halves(ids)) return;
  std::vector<int32_t> joined;
  for (size_t i = 0; i < ids.size(); i += 2) joined.push_back(ids[i] | ids[i + 1] << 16);
  if (is_guess && !are_halves(joined)) {
    refuse(
        "{} has no header, and its ids look like uint32; set data_format to uint32, or to uint16",
        file.path.string());
  }
  refuse("the ids in {} look 64 bits wide; save them as uint32, and set data_format to uint32",
         file.path.string());
}

}  // namespace

TokenFile::TokenFile(const DataFile& file, int64_t vocab_size, const Tokenizer* tokenizer)
    : path_(file.path) {
  File opened = open_unpacked(path_);
  read_header(opened, file, tokenizer);
  Progress progress("checking", "MiB", size_ * width_ >> 20);
  for (int64_t first = 0; first < size_; first += kScannedAtOnce) {
    const std::vector<int32_t> ids = read_unchecked(opened, first, kScannedAtOnce);
    if (first == 0 && offset_ == 0) check_width(file, ids);
    const int32_t* from = ids.data();
    const size_t count = ids.size();
    uint32_t largest = 0;
#pragma omp simd reduction(max : largest)
    for (size_t i = 0; i < count; ++i) largest = std::max<uint32_t>(largest, from[i]);
    if (largest >= vocab_size) {
      refuse(
          "{} holds token id {}, past the vocabulary of {}; is it from another tokenizer, or is "
          "vocab_size too small?",
          path_.string(), largest, vocab_size);
    }
    for (size_t at = 0; at < count; at += kBlockTokens)
      blocks_.push_back(
          TokenDigest::of({from + at, std::min<size_t>(kBlockTokens, count - at)}).value);
    check_stop();
    progress.update(first * width_ >> 20);
  }
  if (opened.path() != path_ || opened.descriptor() < sysconf(_SC_OPEN_MAX) / 2)
    file_ = std::move(opened);
}

void TokenFile::read_header(const File& file, const DataFile& named, const Tokenizer* tokenizer) {
  const std::string name = path_.string();
  const int64_t bytes = file.size();
  Header header{};
  const std::string_view start(reinterpret_cast<char*>(&header),
                               std::min<size_t>(bytes, sizeof(header)));
  file.read_at(0, &header, std::ssize(start));
  refuse_lfs_pointer(path_, start);
  if (header.magic != kNarrowMagic && header.magic != kWideMagic) {
    check_not_text(named, start);
    width_ = named.format == DataFormat::uint32 ? 4 : 2;
    size_ = bytes / width_;
    if (bytes % width_ == 0) return;
    refuse("{} has {}, so it is truncated or holds no {}-bit tokens", name,
           width_ == 2 ? "an odd number of bytes" : "bytes left over", 8 * width_);
  }
  offset_ = sizeof(header);
  width_ = header.magic == kWideMagic ? 4 : 2;
  size_ = header.count;
  if (header.version != (width_ == 4 ? kWideVersion : kNarrowVersion)) {
    refuse("{} is a token file of version {}, which is unknown; run prepare again", name,
           header.version);
  }
  if (std::max<int64_t>(bytes - offset_, 0) != size_ * width_) {
    refuse("{} is truncated or damaged: its header counts {} tokens, and it holds {}", name, size_,
           std::max<int64_t>(bytes - offset_, 0) / width_);
  }
  if (header.fingerprint != 0 && tokenizer != nullptr &&
      !tokenizer->has_fingerprint(header.fingerprint))
    refuse("{} was made with another tokenizer; use that one, or run prepare again", name);
}

/// Fewer than `count` at the end.
std::vector<int32_t> TokenFile::read_unchecked(const File& file, int64_t first,
                                               int64_t count) const {
  const auto check_size = [&] {
    if (file.size() < offset_ + size_ * width_)
      refuse("{} was cut short while in use; restore it, and resume", path_.string());
  };
  check_size();
  count = std::min(count, size_ - first);
  std::vector<int32_t> ids(count);
  std::vector<uint16_t> narrow(width_ == 2 ? count : 0);
  int32_t* to = ids.data();
  uint16_t* from = narrow.data();
  try {
    file.read_at(offset_ + first * width_, width_ == 2 ? static_cast<void*>(from) : to,
                 count * width_);
  } catch (const Error&) {
    check_size();  // It may have been cut just now.
    throw;
  }
  if (width_ == 4) return ids;
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) to[i] = from[i];
  return ids;
}

void TokenFile::read(int64_t first, std::span<int32_t> to) const {
  std::optional<File> reopened;
  const File& file = file_ ? *file_ : reopened.emplace(File::open(path_));
  while (!to.empty()) {
    const int64_t block = first / kBlockTokens, within = first % kBlockTokens;
    const std::vector<int32_t> ids = read_unchecked(file, first - within, kBlockTokens);
    if (TokenDigest::of(ids).value != blocks_[block])
      refuse("{} was changed while in use; restore it, and resume", path_.string());
    const int64_t count = std::min(std::ssize(to), std::ssize(ids) - within);
    std::copy_n(ids.begin() + within, count, to.begin());
    first += count;
    to = to.subspan(count);
  }
}

TokenDigest TokenFile::digest(int64_t first, int64_t count) const {
  TokenDigest whole;
  for (const int64_t end = first + count; first < end; first += count) {
    count = std::min(end - first, kBlockTokens - first % kBlockTokens);
    std::vector<int32_t> ids(count < kBlockTokens ? count : 0);
    if (!ids.empty()) read(first, ids);
    whole.append(ids.empty() ? TokenDigest{blocks_[first / kBlockTokens], count}
                             : TokenDigest::of(ids));
  }
  return whole;
}

TokenFileWriter::TokenFileWriter(fs::path stem, int64_t vocab_size, uint64_t fingerprint,
                                 int64_t shard_tokens)
    : stem_(std::move(stem)),
      width_(vocab_size <= 1 << 16 ? 2 : 4),
      shard_tokens_(shard_tokens),
      fingerprint_(fingerprint) {}

TokenFileWriter::~TokenFileWriter() {
  std::error_code ignored;
  for (const File& shard : shards_) fs::remove(shard.path(), ignored);
}

fs::path TokenFileWriter::name_of_shard(size_t index) const {
  return stem_.string() + (index == 0 ? ".bin" : fmt::format("_{:06}.bin", index));
}

void TokenFileWriter::append(std::span<const int32_t> ids) {
  while (!ids.empty()) {
    const int64_t within = count_ % shard_tokens_,
                  count = std::min(std::ssize(ids), shard_tokens_ - within);
    if (within == 0)
      shards_.push_back(File::create(name_of_shard(shards_.size()).string() + kBeingWritten));
    const std::vector<uint16_t> narrow(ids.begin(), ids.begin() + (width_ == 2 ? count : 0));
    shards_.back().write_at(int64_t{sizeof(Header)} + within * width_,
                            width_ == 2 ? static_cast<const void*>(narrow.data()) : ids.data(),
                            count * width_);
    count_ += count;
    ids = ids.subspan(count);
  }
}

void TokenFileWriter::finish() {
  int64_t left = count_;
  for (const File& shard : shards_) {
    const Header header{.magic = width_ == 2 ? kNarrowMagic : kWideMagic,
                        .version = width_ == 2 ? kNarrowVersion : kWideVersion,
                        .count = static_cast<int32_t>(std::min(left, shard_tokens_)),
                        .fingerprint = fingerprint_};
    shard.write_at(0, &header, sizeof(header));
    shard.sync();
    left -= header.count;
  }
  for (size_t i = 0; i < shards_.size(); ++i) fs::rename(shards_[i].path(), name_of_shard(i));
  for (size_t stale = shards_.size(); fs::remove(name_of_shard(stale));) ++stale;
  shards_.clear();
  sync_folder(stem_.parent_path());
}

}  // namespace backspool
