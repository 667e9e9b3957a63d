// Templates print objects in the order of their keys, which `Json` does not keep.
#include <map>
#include <nlohmann/json.hpp>

#include "framework/chat/jinja/value.h"
#include "framework/core/error.h"

namespace backspool::jinja {
namespace {

/// Takes nlohmann-json's events.
class ValueBuilder {
 public:
  Value result() const { return open_[0].at(0); }

  bool null() { return add(Value::none()); }
  bool boolean(bool flag) { return add(flag); }
  bool number_integer(int64_t number) { return add(number); }
  bool number_unsigned(uint64_t number) {
    return number <= INT64_MAX ? add(static_cast<int64_t>(number))
                               : number_float(static_cast<double>(number), std::to_string(number));
  }
  bool number_float(double number, const std::string& text) {
    const bool is_whole = text.find_first_of(".eE") == std::string::npos;
    return add(is_whole ? Value::long_integer(number, text) : Value(number));
  }
  bool string(std::string& text) { return add(std::move(text)); }
  bool key(std::string& text) { return add(std::move(text)); }
  bool start_array(size_t /*size*/) {
    open_.emplace_back();
    return true;
  }
  bool start_object(size_t /*size*/) {
    open_.emplace_back();
    return true;
  }
  bool end_array() { return add(close()); }
  bool end_object() {
    const List items = close();
    Entries entries;
    std::map<std::string_view, size_t> places;
    for (size_t i = 0; i < items.size(); i += 2) {
      const auto [place, is_new] = places.emplace(items[i].string(), entries.size());
      if (is_new) entries.emplace_back(items[i], Value());
      entries[place->second].second = items[i + 1];
    }
    return add(std::move(entries));
  }
  static bool binary(nlohmann::json::binary_t& /*bytes*/) { return false; }
  static bool parse_error(size_t /*at*/, const std::string& /*token*/,
                          const nlohmann::json::exception& /*error*/) {
    return false;
  }

 private:
  bool add(Value value) {
    open_.back().push_back(std::move(value));
    return true;
  }
  List close() {
    List items = std::move(open_.back());
    open_.pop_back();
    return items;
  }

  /// The lists and objects that have begun. An object's keys and values alternate.
  std::vector<List> open_ = std::vector<List>(1);
};

}  // namespace

Value Value::from_json(std::string_view text) {
  ValueBuilder builder;
  require(nlohmann::json::sax_parse(text, &builder), "Value::from_json: the text is not JSON");
  return builder.result();
}

}  // namespace backspool::jinja
