// Reads JSON that users bring, so that every mistake in it is refused with its place and key.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "framework/io/files.h"

namespace backspool {

/// A value within a document. A missing key and null are both absent.
class Json {
 public:
  Json() = default;
  /// `place` is what messages call the text.
  static Json parse(std::string_view text, std::string place);
  /// Its strings must be valid UTF-8.
  static Json of(nlohmann::json&& value, std::string place, std::string source = "");
  static Json read(const fs::path& file);
  /// Absent if the file does not exist.
  static Json read_if_present(const fs::path& file);

  /// What messages call the document.
  std::string place() const;
  /// The whole document as it was written, with its keys in their order.
  std::string source() const;

  explicit operator bool() const;
  bool is_string() const;
  bool is_array() const;
  bool is_object() const;

  Json operator[](std::string_view key) const;
  /// The same, but failing that, a key that differs in letter case.
  Json in_any_case(std::string_view key) const;
  /// Whether the key is there, even as null.
  bool has(std::string_view key) const;
  /// Of an array; none if absent.
  std::vector<Json> items() const;
  /// Of an object, sorted by key; none if absent.
  std::vector<std::pair<std::string_view, Json>> members() const;

  // Each refuses another type, and an absent value unless there is a fallback.
  std::string string(std::optional<std::string_view> fallback = {}) const;
  bool boolean(std::optional<bool> fallback = {}) const;
  double number(std::optional<double> fallback = {}) const;
  int64_t integer(int64_t least, int64_t most, std::optional<int64_t> fallback = {}) const;

  std::string dump() const;
  /// Throws an InputError: "<place>: <key> is <value>; <cure>".
  [[noreturn]] void refuse_value(std::string_view cure) const;

 private:
  struct Document;
  Json child(const void* value, std::string_view key) const;

  std::shared_ptr<const Document> document_;
  const void* value_ = nullptr;
  std::string key_;
};

/// A JSON file's text. Refuses one that is too large before reading it.
std::string read_json_text(const fs::path& file);

/// Where the string that opens at `quote` closes.
size_t end_of_json_string(std::string_view text, size_t quote);

/// Calls `use` with the value on each line that is not blank, until it returns false.
void for_each_json_line(const fs::path& file, const std::function<bool(const Json&)>& use);

}  // namespace backspool
