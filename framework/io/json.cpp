#include "framework/io/json.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "framework/core/error.h"
#include "framework/core/reporting.h"
#include "framework/io/text.h"

namespace backspool {
namespace {

using Value = nlohmann::json;

constexpr int64_t kDeepest = 100, kMostValues = 8'000'000, kLargestFile = 256 << 20;

const Value& value_at(const void* pointer) {
  static const Value kNull;
  return pointer != nullptr ? *static_cast<const Value*>(pointer) : kNull;
}

/// Runs before parsing, which takes tens of bytes for each value, and whose result is walked
/// recursively.
void check_extent(std::string_view text, const std::string& place) {
  int64_t depth = 0, values = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '"') {
      at = end_of_json_string(text, at);
    } else if (c == ']' || c == '}') {
      --depth;
    } else if (c == '[' || c == '{' || c == ',') {
      if (c != ',' && ++depth > kDeepest) refuse("{} is nested more than {} deep", place, kDeepest);
      if (++values > kMostValues) refuse("{} passes the limit of {} values", place, kMostValues);
    }
  }
}

}  // namespace

struct Json::Document {  // NOLINT(bugprone-exception-escape): an empty Value cannot throw.
  Value root;
  std::string place, source;
};

Json Json::parse(std::string_view text, std::string place) {
  check_extent(text, place);
  Value root;
  try {
    root = Value::parse(text);
  } catch (const Value::exception& error) {
    std::string_view what = error.what();
    what.remove_prefix(what.find("] ") + 2);
    refuse("{} is not valid JSON: {}", place, repaired(what.substr(0, what.find("; last read"))));
  }
  return of(std::move(root), std::move(place), std::string(text));
}

Json Json::of(Value&& value, std::string place, std::string source) {
  auto document = std::make_shared<Document>();
  document->root = std::move(value);
  document->place = std::move(place);
  document->source = std::move(source);
  Json json;
  json.value_ = &document->root;
  json.document_ = std::move(document);
  return json;
}

std::string read_json_text(const fs::path& file) {
  if (File::open(file).size() > kLargestFile) {
    refuse("{} is larger than {}, the limit for JSON", file.string(), format_bytes(kLargestFile));
  }
  return read_text(file);
}

Json Json::read(const fs::path& file) { return parse(read_json_text(file), file.string()); }

Json Json::read_if_present(const fs::path& file) { return is_present(file) ? read(file) : Json(); }

std::string Json::place() const { return document_ ? document_->place : "a file that is missing"; }

std::string Json::source() const {
  if (!document_) return dump();
  return document_->source.empty() ? document_->root.dump() : document_->source;
}

Json::operator bool() const { return !value_at(value_).is_null(); }
bool Json::is_string() const { return value_at(value_).is_string(); }
bool Json::is_array() const { return value_at(value_).is_array(); }
bool Json::is_object() const { return value_at(value_).is_object(); }

Json Json::child(const void* value, std::string_view key) const {
  Json json;
  json.document_ = document_;
  json.value_ = value;
  key = key.substr(0, 100);  // It is only for messages, and each descendant has a copy.
  json.key_ = key_.empty() || key.empty() ? key_ + std::string(key) : key_ + "." + std::string(key);
  return json;
}

Json Json::operator[](std::string_view key) const {
  if (*this && !is_object()) refuse_value(fmt::format("it must be an object, with {} in it", key));
  const Value& value = value_at(value_);
  const auto found = value.find(key);
  return child(found != value.end() ? &*found : nullptr, key);
}

Json Json::in_any_case(std::string_view key) const {
  if (has(key) || !is_object()) return (*this)[key];
  for (const auto& [own, value] : members()) {
    if (lowered(own) == lowered(key)) return value;
  }
  return (*this)[key];
}

bool Json::has(std::string_view key) const { return value_at(value_).contains(key); }

std::vector<Json> Json::items() const {
  if (*this && !is_array()) refuse_value("it must be a list");
  std::vector<Json> all;
  for (const Value& item : value_at(value_)) all.push_back(child(&item, ""));
  return all;
}

std::vector<std::pair<std::string_view, Json>> Json::members() const {
  if (!*this) return {};
  if (!is_object()) refuse_value("it must be an object");
  std::vector<std::pair<std::string_view, Json>> all;
  for (const auto& [key, item] : value_at(value_).get_ref<const Value::object_t&>()) {
    all.emplace_back(key, child(&item, key));
  }
  return all;
}

std::string Json::string(std::optional<std::string_view> fallback) const {
  if (!*this && fallback) return std::string(*fallback);
  if (!is_string()) refuse_value("it must be a string");
  return value_at(value_).get<std::string>();
}

bool Json::boolean(std::optional<bool> fallback) const {
  if (!*this && fallback) return *fallback;
  if (!value_at(value_).is_boolean()) refuse_value("it must be true or false");
  return value_at(value_).get<bool>();
}

double Json::number(std::optional<double> fallback) const {
  if (!*this && fallback) return *fallback;
  if (!value_at(value_).is_number()) refuse_value("it must be a number");
  return value_at(value_).get<double>();
}

int64_t Json::integer(int64_t least, int64_t most, std::optional<int64_t> fallback) const {
  if (!*this && fallback) return *fallback;
  const Value& value = value_at(value_);
  const bool is_whole = value.is_number() && std::abs(value.get<double>()) < 0x1p63 &&
                        value.get<double>() == std::floor(value.get<double>());
  if (!is_whole || value.get<int64_t>() < least || value.get<int64_t>() > most) {
    refuse_value(fmt::format("it must be a whole number from {} to {}", least, most));
  }
  return value.get<int64_t>();
}

std::string Json::dump() const { return value_at(value_).dump(); }

void Json::refuse_value(std::string_view cure) const {
  const std::string shown = !*this ? "missing" : excerpt(is_string() ? string() : dump());
  refuse("{}: {} is {}; {}", place(), key_.empty() ? "the value" : repaired(key_), shown, cure);
}

size_t end_of_json_string(std::string_view text, size_t quote) {
  while (++quote < text.size() && text[quote] != '"') quote += text[quote] == '\\' ? 1 : 0;
  return quote;
}

}  // namespace backspool
