#include "framework/data/tokens.h"

#include <algorithm>
#include <array>
#include <utility>

#include "framework/core/error.h"

namespace backspool {
namespace {

constexpr int32_t kNarrowMagic = 20240520, kWideMagic = 20240801;
constexpr int32_t kNarrowVersion = 1, kWideVersion = 7;
/// How far into a stream ids are checked up front. Later ones are checked as they are read.
constexpr int64_t kCheckedAtOnce = int64_t{1} << 30;

struct Header {
  int32_t magic, version, count;
  int32_t reserved;
  uint64_t fingerprint;  ///< Our addition, in words that llm.c leaves 0.
  std::array<int32_t, 250> unused;
};
static_assert(sizeof(Header) == 1024);

template <class Body>
void with_width(int64_t width, Body body) {
  if (width == 1) return body(uint8_t{});
  if (width == 2) return body(uint16_t{});
  body(uint32_t{});
}

std::string narrowed(std::span<const int32_t> ids, int64_t width) {
  std::string bytes(ids.size() * width, '\0');
  with_width(width,
             [&]<class T>(T) { std::ranges::copy(ids, reinterpret_cast<T*>(bytes.data())); });
  return bytes;
}

}  // namespace

void TokenStream::append(std::span<const int32_t> ids) {
  if (ids.empty()) return;
  const int32_t largest = std::ranges::max(ids);
  const int width = largest < 1 << 8 ? 1 : largest < 1 << 16 ? 2 : 4;
  const auto bytes = std::make_shared<std::string>(narrowed(ids, width));
  parts_.push_back({bytes, bytes->data(), width, size_, std::ssize(ids)});
  size_ += std::ssize(ids);
}

void TokenStream::append(const TokenStream& other) {
  for (Part part : other.parts_) {
    part.start = std::exchange(size_, size_ + part.count);
    parts_.push_back(std::move(part));
  }
}

void TokenStream::append_file(const fs::path& file, int64_t vocab_size, uint64_t fingerprint) {
  const auto mapped = std::make_shared<MappedFile>(file);
  std::string_view bytes = mapped->bytes();
  refuse_lfs_pointer(file, bytes);
  Header header{};
  bytes.copy(reinterpret_cast<char*>(&header), sizeof(header));
  const int width = header.magic == kWideMagic ? 4 : 2;
  if (header.magic == kNarrowMagic || header.magic == kWideMagic) {
    bytes.remove_prefix(std::min(sizeof(header), bytes.size()));
    if (header.version != (width == 4 ? kWideVersion : kNarrowVersion)) {
      refuse("{} is a token file of version {}, which is unknown; run prepare again", file.string(),
             header.version);
    }
    if (std::ssize(bytes) != int64_t{header.count} * width) {
      refuse("{} is truncated or damaged: its header counts {} tokens, and it holds {}",
             file.string(), header.count, bytes.size() / width);
    }
    if (header.fingerprint != 0 && fingerprint != 0 && header.fingerprint != fingerprint) {
      refuse("{} was made with another tokenizer; use that one, or run prepare again",
             file.string());
    }
  } else if (bytes.size() % 2 != 0) {
    refuse("{} has an odd number of bytes, so it is truncated or holds no 16-bit tokens",
           file.string());
  }
  const int64_t first = size_, count = std::ssize(bytes) / width;
  if (count == 0) return;
  parts_.push_back({mapped, bytes.data(), width, first, count, file.string(), vocab_size});
  size_ += count;
  std::vector<int32_t> ids(1 << 14);
  for (int64_t at = first; at < std::min(size_, kCheckedAtOnce); at += std::ssize(ids)) {
    read(at, std::span(ids).first(std::min(std::ssize(ids), size_ - at)));
  }
  mapped->release_pages();
}

TokenStream TokenStream::slice(int64_t first, int64_t count) const {
  TokenStream result;
  for (Part part : parts_) {
    const int64_t begin = std::max(first, part.start),
                  end = std::min(first + count, part.start + part.count);
    if (begin >= end) continue;
    part.data += (begin - part.start) * part.width;
    part.start = result.size_;
    result.size_ += part.count = end - begin;
    result.parts_.push_back(std::move(part));
  }
  return result;
}

void TokenStream::read(int64_t first, std::span<int32_t> to) const {
  require(first >= 0 && first + std::ssize(to) <= size_, "TokenStream: a read passes the end");
  if (to.empty()) return;
  for (auto part = std::ranges::upper_bound(parts_, first, {}, &Part::start) - 1; !to.empty();
       ++part) {
    const int64_t within = first - part->start,
                  count = std::min(std::ssize(to), part->count - within);
    uint32_t largest = 0;
    with_width(part->width, [&]<class T>(T) {
      const T* from = reinterpret_cast<const T*>(part->data) + within;
#pragma omp simd reduction(max : largest)
      for (int64_t i = 0; i < count; ++i) {
        to[i] = static_cast<int32_t>(from[i]);
        largest = std::max<uint32_t>(largest, from[i]);
      }
    });
    if (largest >= part->vocab_size) {
      refuse(
          "{} holds token id {}, past the vocabulary of {}; is it from another tokenizer, or is "
          "vocab_size too small?",
          part->file, largest, part->vocab_size);
    }
    first += count;
    to = to.subspan(count);
  }
}

uint64_t TokenStream::fingerprint() const {
  constexpr int64_t kRun = 4096, kRuns = 256;
  uint64_t hash = size_;
  std::vector<int32_t> ids;
  for (int64_t first = 0; first < size_; first += std::max(kRun, size_ / kRuns)) {
    ids.resize(std::min(kRun, size_ - first));
    read(first, ids);
    hash =
        checksum({reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(int32_t)}, hash);
  }
  return hash;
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
    shards_.back().write_at(int64_t{sizeof(Header)} + within * width_,
                            narrowed(ids.first(count), width_).data(), count * width_);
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
