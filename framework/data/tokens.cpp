#include "framework/data/tokens.h"

#include <algorithm>
#include <utility>

#include "framework/core/error.h"
#include "framework/data/token_file.h"

namespace backspool {
namespace {

template <class Body>
void with_width(int64_t width, Body body) {
  if (width == 1) return body(uint8_t{});
  if (width == 2) return body(uint16_t{});
  body(uint32_t{});
}

}  // namespace

void TokenStream::append_part(Part part) {
  if (part.count == 0) return;
  part.start = std::exchange(size_, size_ + part.count);
  parts_.push_back(std::move(part));
}

void TokenStream::append(std::span<const int32_t> ids) {
  if (ids.empty()) return;
  const int32_t largest = std::ranges::max(ids);
  const int width = largest < 1 << 8 ? 1 : largest < 1 << 16 ? 2 : 4;
  const auto bytes = std::make_shared<std::string>(ids.size() * width, '\0');
  with_width(width,
             [&]<class T>(T) { std::ranges::copy(ids, reinterpret_cast<T*>(bytes->data())); });
  append_part(Part{
      .bytes = bytes, .width = width, .count = std::ssize(ids), .digest = TokenDigest::of(ids)});
}

void TokenStream::append(const TokenStream& other) {
  for (const Part& part : other.parts_) append_part(part);
}

void TokenStream::append_file(std::shared_ptr<const TokenFile> file) {
  const int64_t count = file->size();
  append_part(Part{.file = std::move(file), .count = count});
}

TokenStream TokenStream::slice(int64_t first, int64_t count) const {
  TokenStream result;
  for (Part part : parts_) {
    const int64_t begin = std::max(first, part.start),
                  end = std::min(first + count, part.start + part.count);
    if (begin >= end) continue;
    if (end - begin < part.count) part.digest.reset();
    part.skipped += begin - part.start;
    part.count = end - begin;
    result.append_part(std::move(part));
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
    if (part->file) {
      part->file->read(part->skipped + within, to.first(count));
    } else {
      with_width(part->width, [&]<class T>(T) {
        const T* from = reinterpret_cast<const T*>(part->bytes->data()) + part->skipped + within;
        int32_t* ids = to.data();
#pragma omp simd
        for (int64_t i = 0; i < count; ++i) ids[i] = static_cast<int32_t>(from[i]);
      });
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

uint64_t TokenStream::digest() const {
  TokenDigest whole;
  for (const Part& part : parts_) {
    if (part.digest) {
      whole.append(*part.digest);
    } else if (part.file) {
      whole.append(part.file->digest(part.skipped, part.count));
    } else {
      std::vector<int32_t> ids(part.count);
      read(part.start, ids);
      whole.append(TokenDigest::of(ids));
    }
  }
  return whole.value;
}

}  // namespace backspool
