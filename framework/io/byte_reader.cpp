#include "framework/io/byte_reader.h"

#include <archive.h>
#include <zlib.h>

#include <algorithm>
#include <exception>
#include <utility>

#include "framework/core/reporting.h"

namespace backspool {
namespace {

constexpr int64_t kPackedPiece = 64 << 10, kUnpackedPiece = 1 << 20;
/// Text shrinks to a third or a tenth, and logs to a fiftieth.
constexpr int64_t kMostExpansion = 100, kFreeExpansion = 256 << 20;
/// A file that expands too much by here is tried to its end before anything more is made of it.
constexpr int64_t kSuspectExpansion = 4 << 20;

}  // namespace

/// The file as it is stored.
class ByteReader::Source {
 public:
  explicit Source(const fs::path& path) : file(File::open(path)), start(file.read(16)) {}

  /// Empty at the end. It is valid until the next call.
  std::string& next() {
    piece_ = start.empty() ? file.read(kPackedPiece) : std::exchange(start, {});
    taken += std::ssize(piece_);
    return piece_;
  }
  [[noreturn]] void refuse_damage(const char* problem) const {
    if (problem != nullptr && std::string_view(problem).find("memory") != std::string_view::npos) {
      refuse("{} needs too much memory to decompress, as after zstd --long; unpack it into a pipe",
             file.path().string());
    }
    refuse("{} cannot be decompressed: {}; is it cut short or damaged?", file.path().string(),
           problem != nullptr ? problem : "it ends early");
  }

  File file;
  std::string start;
  int64_t taken = 0;

 private:
  std::string piece_;
};

class ByteReader::Decompressor {
 public:
  Decompressor() = default;
  Decompressor(const Decompressor&) = delete;
  Decompressor& operator=(const Decompressor&) = delete;
  virtual ~Decompressor() = default;
  /// How many bytes it gave; 0 only at the end.
  virtual int64_t read(char* to, int64_t room) = 0;
};

namespace {

/// Through zlib, because libarchive does not verify gzip's checksum.
class Gunzip : public ByteReader::Decompressor {
 public:
  explicit Gunzip(ByteReader::Source& source) : source_(source) {
    require(inflateInit2(&stream_, 16 + MAX_WBITS) == Z_OK, "zlib cannot start");
  }
  ~Gunzip() override { inflateEnd(&stream_); }

  int64_t read(char* to, int64_t room) override {
    stream_.next_out = reinterpret_cast<Bytef*>(to);
    stream_.avail_out = room;
    while (stream_.avail_out == room) {
      if (stream_.avail_in == 0) {
        std::string& piece = source_.next();
        stream_.next_in = reinterpret_cast<Bytef*>(piece.data());
        stream_.avail_in = piece.size();
        if (piece.empty() && has_ended_) break;
      }
      if (has_ended_) inflateReset(&stream_);  // Another member follows.
      const int status = inflate(&stream_, Z_NO_FLUSH);
      has_ended_ = status == Z_STREAM_END;
      if (status != Z_OK && !has_ended_) source_.refuse_damage(stream_.msg);
    }
    return room - stream_.avail_out;
  }

 private:
  ByteReader::Source& source_;
  z_stream stream_{};
  bool has_ended_ = false;
};

class Unarchive : public ByteReader::Decompressor {
 public:
  Unarchive(ByteReader::Source& source, int filter) : source_(source) {
    archive* reader = archive_.get();
    require(reader != nullptr && archive_read_support_filter_by_code(reader, filter) == ARCHIVE_OK,
            "this libarchive cannot decompress {}", source.file.path().string());
    archive_read_support_format_raw(reader);
    archive_read_support_format_empty(reader);
    check(archive_read_open(reader, this, nullptr, feed, nullptr));
    archive_entry* entry = nullptr;
    is_empty_ = check(archive_read_next_header(reader, &entry)) == ARCHIVE_EOF;
    if (archive_filter_code(reader, 0) != filter) source_.refuse_damage("its header is not valid");
  }

  int64_t read(char* to, int64_t room) override {
    const int64_t got = is_empty_ ? 0 : check(archive_read_data(archive_.get(), to, room));
    if (got == 0 && archive_filter_bytes(archive_.get(), -1) < source_.taken)
      source_.refuse_damage("other bytes follow its end");
    return got;
  }

 private:
  static la_ssize_t feed(archive* /*reader*/, void* self, const void** bytes) {
    Unarchive& unarchive = *static_cast<Unarchive*>(self);
    try {
      const std::string& piece = unarchive.source_.next();
      *bytes = piece.data();
      return std::ssize(piece);
    } catch (...) {  // It must not pass through libarchive.
      unarchive.failure_ = std::current_exception();
      return ARCHIVE_FATAL;
    }
  }

  int64_t check(int64_t result) const {
    if (failure_) std::rethrow_exception(failure_);
    if (result < 0) source_.refuse_damage(archive_error_string(archive_.get()));
    return result;
  }

  ByteReader::Source& source_;
  std::unique_ptr<archive, int (*)(archive*)> archive_{archive_read_new(), archive_read_free};
  std::exception_ptr failure_;
  bool is_empty_ = false;
};

std::unique_ptr<ByteReader::Decompressor> decompressor_for(ByteReader::Source& source) {
  const std::string_view start = source.start;
  const auto has = [&](size_t at, std::string_view magic) {
    return start.substr(std::min(at, start.size())).starts_with(magic);
  };
  // Two bytes are also the token id 35615, so gzip's method and its reserved flags must fit too.
  if (has(0, "\x1f\x8b\x08") && (start.size() < 4 || (start[3] & 0xe0) == 0))
    return std::make_unique<Gunzip>(source);
  // zstd may begin with a skippable frame, and an empty bzip2 has only its last block.
  if (has(0, "\x28\xb5\x2f\xfd") || (has(1, "\x2a\x4d\x18") && (start[0] & 0xf0) == 0x50))
    return std::make_unique<Unarchive>(source, ARCHIVE_FILTER_ZSTD);
  if (has(0, "\xfd\x37zXZ")) return std::make_unique<Unarchive>(source, ARCHIVE_FILTER_XZ);
  if (has(0, "BZh") && (has(4, "1AY&SY") || has(4, "\x17rE8P\x90")))
    return std::make_unique<Unarchive>(source, ARCHIVE_FILTER_BZIP2);
  return nullptr;
}

}  // namespace

ByteReader::ByteReader(const fs::path& path, bool unpacks)
    : source_(std::make_unique<Source>(path)),
      decompressor_(unpacks ? decompressor_for(*source_) : nullptr) {
  if (!decompressor_) peeked_ = std::move(source_->start);
}

ByteReader::ByteReader(ByteReader&&) noexcept = default;
ByteReader::~ByteReader() = default;

const fs::path& ByteReader::path() const { return source_->file.path(); }

std::string_view ByteReader::peek(int64_t bytes) {
  if (std::ssize(peeked_) < bytes) peeked_ += take(bytes - std::ssize(peeked_));
  return std::string_view(peeked_).substr(0, bytes);
}

std::string ByteReader::read(int64_t bytes) {
  if (peeked_.empty()) return take(bytes);
  std::string result(peek(bytes));
  peeked_.erase(0, result.size());
  return result;
}

std::string ByteReader::take(int64_t bytes) {
  if (!decompressor_) return source_->file.read(bytes);
  check_stop();
  std::string result(bytes, '\0');
  int64_t done = 0;
  for (int64_t got = 1; done < bytes && got > 0; done += got)
    got = decompressor_->read(result.data() + done, bytes - done);
  result.resize(done);
  check_expansion(path(), source_->taken, unpacked_ += done);
  if (unpacked_ > kSuspectExpansion + kMostExpansion * source_->taken &&
      std::exchange(looks_ahead_, false) && fs::is_regular_file(path())) {
    ByteReader trial(path(), true);
    trial.looks_ahead_ = false;
    while (!trial.read(kUnpackedPiece).empty()) {
    }
  }
  return result;
}

File open_unpacked(const fs::path& path) {
  ByteReader reader(path, true);
  if (!reader.decompressor_ && fs::is_regular_file(path)) return std::move(reader.source_->file);
  File copy = File::temporary();
  for (std::string piece; !(piece = reader.read(kUnpackedPiece)).empty();) copy.append(piece);
  return copy;
}

int64_t most_unpacked(int64_t packed) { return kFreeExpansion + kMostExpansion * packed; }

void check_expansion(const fs::path& path, int64_t packed, int64_t unpacked) {
  if (unpacked <= most_unpacked(packed)) return;
  refuse(
      "{} expands past the limit of {} and {} times its size; if that is meant, store it "
      "uncompressed",
      path.string(), format_bytes(kFreeExpansion), kMostExpansion);
}

}  // namespace backspool
