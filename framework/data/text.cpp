#include "framework/data/text.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <utility>

#include "framework/core/error.h"

namespace backspool {
namespace {

constexpr int64_t kPiece = 1 << 20;

struct Prefix {
  size_t found, needed;
};

/// How many bytes fit the character that the first byte of `text` announces.
Prefix scan(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return {1, 1};
  if (lead < 0xc2 || lead > 0xf4) return {0, 1};
  const size_t needed = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates, and codes past U+10FFFF.
  int low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
  int high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
  size_t found = 1;
  for (; found < std::min(needed, text.size()); ++found, low = 0x80, high = 0xbf) {
    const auto byte = static_cast<unsigned char>(text[found]);
    if (byte < low || byte > high) break;
  }
  return {found, needed};
}

}  // namespace

size_t character_length(std::string_view text) {
  if (text.empty()) return 0;
  const auto [found, needed] = scan(text);
  return found == needed ? needed : 0;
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
    const auto [found, needed] = scan(text.substr(text.size() - tail));
    if (found == tail && needed > tail) return tail;
  }
  return 0;
}

char32_t code_point(std::string_view character) {
  if (character.size() == 1) return static_cast<unsigned char>(character[0]);
  char32_t code = character[0] & (0x7f >> character.size());
  for (const char byte : character.substr(1)) code = code << 6 | (byte & 0x3f);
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
    text.remove_prefix(good + std::max<size_t>(scan(text.substr(good)).found, 1));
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

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

TextReader::TextReader(const fs::path& path, TextRules rules)
    : file_(File::open(path)), rules_(rules), raw_(file_.read(64)) {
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
  const auto unit = [&](size_t at) -> char32_t {
    const size_t high = encoding_ == Encoding::utf16_big ? 0 : 1;
    return static_cast<unsigned char>(raw_[at + high]) << 8 |
           static_cast<unsigned char>(raw_[at + 1 - high]);
  };
  std::string text;
  size_t at = 0;
  for (; at + (is_last ? 1 : 3) < raw_.size(); at += 2) {
    char32_t code = unit(at);
    if (code >> 10 == 0xd800 >> 10 && at + 3 < raw_.size() && unit(at + 2) >> 10 == 0xdc00 >> 10) {
      code = 0x10000 + ((code & 0x3ff) << 10 | (unit(at += 2) & 0x3ff));
    } else if (code >> 11 == 0xd800 >> 11) {
      refuse_after(text, "the UTF-16 has half a surrogate pair");
    }
    text += to_utf8(code);
  }
  raw_.erase(0, at);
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
