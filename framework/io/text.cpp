#include "framework/io/text.h"

#include <iconv.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <memory>
#include <utility>

#include "framework/core/reporting.h"

namespace backspool {
namespace {

constexpr int64_t kPiece = 1 << 20;

/// The length of the character that `text` starts with, or a negative number.
int64_t decode_first(std::string_view text, int32_t& code) {
  return utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &code);
}

/// Whether more bytes could make one character of `start`. A second byte's range always reaches
/// the lowest or the highest continuation byte.
bool is_unfinished(std::string_view start) {
  return std::ranges::any_of(std::array{'\x80', '\xbf'}, [&](char next) {
    return character_length(std::string(start).append(3, next)) > start.size();
  });
}

}  // namespace

size_t character_length(std::string_view text) {
  int32_t code = 0;
  return std::max<int64_t>(decode_first(text, code), 0);
}

size_t valid_length(std::string_view text) {
  size_t at = 0;
  while (at < text.size()) {
    const size_t length = (text[at] & 0x80) == 0 ? 1 : character_length(text.substr(at));
    if (length == 0) break;
    at += length;
  }
  return at;
}

size_t unfinished_length(std::string_view text) {
  for (size_t tail = 1; tail <= std::min<size_t>(3, text.size()); ++tail) {
    if (is_unfinished(text.substr(text.size() - tail))) return tail;
  }
  return 0;
}

char32_t code_point(std::string_view character) {
  int32_t code = 0;
  decode_first(character, code);
  return code;
}

std::string to_utf8(char32_t code) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const auto length = utf8proc_encode_char(static_cast<int32_t>(code), bytes.data());
  return {bytes.begin(), bytes.begin() + length};
}

std::string repaired(std::string_view text) {
  std::string result;
  while (true) {
    const size_t good = valid_length(text);
    result += text.substr(0, good);
    if (good == text.size()) return result;
    result += "\uFFFD";
    // As in Python and Rust, all of a character that was cut short counts once.
    size_t bad = 1;
    while (good + bad < text.size() && is_unfinished(text.substr(good, bad + 1))) ++bad;
    text.remove_prefix(good + bad);
  }
}

std::string replaced(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (size_t at = 0; !from.empty() && (at = text.find(from)) != std::string_view::npos;) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return result.append(text);
}

std::string percent_decoded(std::string_view url) {
  std::string text;
  for (size_t at = 0; at < url.size(); ++at) {
    auto byte = static_cast<uint8_t>(url[at]);
    if (byte == '%' && at + 2 < url.size() &&
        std::from_chars(&url[at + 1], &url[at + 1] + 2, byte, 16).ptr == &url[at + 1] + 2)
      at += 2;
    text += static_cast<char>(byte);
  }
  return text;
}

std::string lowered(std::string_view text) {
  std::string result(text);
  std::ranges::transform(result, result.begin(), [](unsigned char c) { return std::tolower(c); });
  return result;
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

TextReader::TextReader(ByteReader bytes, TextRules rules)
    : file_(std::move(bytes)), rules_(rules), raw_(file_.read(64)) {
  const fs::path& path = file_.path();
  refuse_lfs_pointer(path, raw_);
  if (raw_.starts_with("\x1f\x8b") || raw_.starts_with("\x28\xb5\x2f\xfd") ||
      raw_.starts_with("PK\3\4")) {
    refuse("{} is compressed; unpack it first", path.string());
  }
  if (raw_.starts_with(std::string_view("\xff\xfe\0\0", 4)) ||
      raw_.starts_with(std::string_view("\0\0\xfe\xff", 4))) {
    refuse("{} is UTF-32; save it as UTF-8", path.string());
  }
  if (raw_.starts_with("\xff\xfe")) encoding_ = Encoding::utf16_little;
  if (raw_.starts_with("\xfe\xff")) encoding_ = Encoding::utf16_big;
  raw_.erase(0, encoding_ != Encoding::utf8 ? 2 : raw_.starts_with("\xef\xbb\xbf") ? 3 : 0);
  const std::string_view start = raw_;
  if (encoding_ == Encoding::utf8 && !rules.any_bytes && start.size() >= 8 &&
      std::ranges::count(start, '\0') >= std::ssize(start) / 3) {
    refuse("{} is full of zero bytes, like UTF-16 without its mark; save it as UTF-8",
           path.string());
  }
}

std::string TextReader::next() {
  const std::string piece = file_.read(kPiece);
  const bool is_last = std::ssize(piece) < kPiece;
  raw_ += piece;
  std::string text = encoding_ == Encoding::utf8 ? take_utf8(is_last) : take_utf16(is_last);
  lines_decoded_ += std::ranges::count(text, '\n');
  if (rules_.keep_line_ends) return text;
  if (std::exchange(holds_return_, !is_last && text.ends_with('\r')))
    text.insert(text.begin(), '\r');
  if (holds_return_) text.pop_back();
  return replaced(text, "\r\n", "\n");
}

std::string TextReader::take_utf8(bool is_last) {
  std::string text = std::move(raw_);
  const size_t whole = text.size() - (is_last ? 0 : unfinished_length(text));
  raw_ = text.substr(whole);
  text.resize(whole);
  const size_t good = rules_.any_bytes ? whole : valid_length(text);
  if (good < whole) {
    refuse_after(text.substr(0, good),
                 fmt::format("byte 0x{:02X} is not UTF-8 (is the file Latin-1?)",
                             static_cast<unsigned char>(text[good])));
  }
  return text;
}

std::string TextReader::take_utf16(bool is_last) {
  const std::unique_ptr<void, int (*)(iconv_t)> converter(
      iconv_open("UTF-8", encoding_ == Encoding::utf16_big ? "UTF-16BE" : "UTF-16LE"), iconv_close);
  std::string text(2 * raw_.size(), '\0');
  char *from = raw_.data(), *to = text.data();
  size_t left = raw_.size(), room = text.size();
  const bool is_bad =
      iconv(converter.get(), &from, &left, &to, &room) == SIZE_MAX && errno != EINVAL;
  text.resize(text.size() - room);
  if (is_bad) refuse_after(text, "the UTF-16 has half a surrogate pair");
  raw_.erase(0, raw_.size() - left);
  if (is_last && !raw_.empty()) refuse_after(text, "the UTF-16 ends within a character");
  return text;
}

void TextReader::refuse_after(std::string_view good, std::string_view problem) const {
  refuse("{}:{}: {}; save it as UTF-8", file_.path().string(),
         lines_decoded_ + std::ranges::count(good, '\n') + 1, problem);
}

std::optional<std::string> TextReader::next_line() {
  size_t end = lines_.find('\n', line_start_);
  while (end == std::string::npos) {
    lines_.erase(0, std::exchange(line_start_, 0));
    const size_t searched = lines_.size();
    const std::string more = next();
    if (more.empty() && lines_.empty()) return std::nullopt;
    lines_ += more.empty() ? "\n" : more;
    end = lines_.find('\n', searched);
    if (static_cast<int64_t>(std::min(end, lines_.size())) > rules_.longest_line) {
      refuse("{}:{}: the line passes the limit of {}; split it", path().string(),
             lines_returned_ + 1, format_bytes(rules_.longest_line));
    }
  }
  ++lines_returned_;
  const size_t start = std::exchange(line_start_, end + 1);
  return lines_.substr(start, end - start);
}

std::string TextReader::place() const {
  return fmt::format("{}:{}", file_.path().string(), lines_returned_);
}

std::string read_text(const fs::path& path, TextRules rules) {
  TextReader reader(path, rules);
  std::string text;
  for (std::string piece; !(piece = reader.next()).empty();) text += piece;
  return text;
}

}  // namespace backspool
