// The filters that work on the items of a list, a dict or a string.
#include <algorithm>

#include "framework/chat/jinja/builtins.h"
#include "framework/chat/jinja/operators.h"
#include "framework/chat/jinja/strings.h"
#include "framework/core/error.h"

namespace backspool::jinja {
namespace {

/// `path` is none for the item itself, or such as "function.name" or "calls.0".
Value at_path(Value item, const Value& path, const Value& fallback = Value::none()) {
  if (path.is(Kind::none)) return item;
  for (const Value& part : path.is(Kind::string) ? split(path.string(), ".", -1) : List{path}) {
    const bool is_index = part.is(Kind::string) && part.is_true() &&
                          part.string().find_first_not_of("0123456789") == std::string::npos;
    item = item_of(item, is_index ? apply_filter("int", part, {}) : part);
    if (item.is(Kind::undefined) && !fallback.is(Kind::none)) item = fallback;
  }
  return item;
}

/// Each item after what it is compared by, which the arguments `case_sensitive` and `attribute`
/// say.
Entries with_keys(const Value& items, Arguments& a) {
  const bool minds_case = a.take("case_sensitive", false).is_true();
  const Value path = a.take("attribute", Value::none());
  if (path.is(Kind::string) && path.string().find(',') != std::string::npos)
    refuse("sorting by several attributes is not supported");
  Entries pairs;
  for (const Value& item : list_of(items)) {
    const Value key = at_path(item, path);
    pairs.emplace_back(
        key.is(Kind::string) && !minds_case ? in_case(key.string(), Case::lower) : key, item);
  }
  return pairs;
}

List without_keys(const Entries& pairs) {
  List items;
  for (const auto& [key, item] : pairs) items.push_back(item);
  return items;
}

Value no_item() { return Value::undefined("an empty list has no such item"); }

Value sort_filter(const Value& value, Arguments& a) {
  const bool descends = a.take("reverse", false).is_true();
  Entries pairs = with_keys(value, a);
  sort_by_first(pairs, descends);
  return without_keys(pairs);
}

Value pairs_of(const Value& dict) { return call(attribute_of(dict, "items"), {}); }

Value dictsort_filter(const Value& value, Arguments& a) {
  const Value minds_case = a.take("case_sensitive", false), by = a.take("by", "key");
  if (by.string() != "key" && by.string() != "value") refuse("dictsort goes by key or by value");
  Arguments order;
  order.positional = {a.take("reverse", false), minds_case, by.string() == "key" ? 0 : 1};
  return sort_filter(pairs_of(value), order);
}

template <bool kIsLargest>
Value extreme_filter(const Value& value, Arguments& a) {
  Entries pairs = with_keys(value, a);
  sort_by_first(pairs, kIsLargest);
  return pairs.empty() ? no_item() : pairs[0].second;
}

Value unique_filter(const Value& value, Arguments& a) {
  Entries firsts;
  for (const auto& pair : with_keys(value, a)) {
    if (find(firsts, pair.first) == nullptr) firsts.push_back(pair);
  }
  return {without_keys(firsts), Kind::generator};
}

Value items_filter(const Value& value, Arguments& /*a*/) {
  if (!value.is(Kind::undefined) && !value.is(Kind::dict)) value.refuse_for("items");
  return {value.is(Kind::dict) ? pairs_of(value).items() : List(), Kind::generator};
}

Value last_filter(const Value& value, Arguments& /*a*/) {
  if (value.is(Kind::generator)) value.refuse_for("last");
  const Value items = value.has_items() ? value : list_of(value);
  return items.is_true() ? items.items().back() : no_item();
}

Value reverse_filter(const Value& value, Arguments& /*a*/) {
  if (value.is(Kind::string)) return slice_of(value, Value::none(), Value::none(), -1);
  List items = list_of(value);
  std::ranges::reverse(items);
  return {std::move(items), value.is(Kind::generator) ? Kind::list : Kind::generator};
}

Value join_filter(const Value& value, Arguments& a) {
  const std::string between = to_text(a.take("d", ""));
  const Value path = a.take("attribute", Value::none());
  Buffer text;
  std::string_view separator;
  for (const Value& item : list_of(value))
    text << std::exchange(separator, between) << to_text(at_path(item, path));
  return text.take();
}

Value sum_filter(const Value& value, Arguments& a) {
  const Value path = a.take("attribute", Value::none());
  Value sum = a.take("start", 0);
  for (const Value& item : list_of(value)) sum = calculate("+", sum, at_path(item, path));
  return sum;
}

Value batch_filter(const Value& value, Arguments& a) {
  const int64_t size = a.take("linecount").integer();
  if (size < 1) refuse("batch needs a count above zero");
  const Value fill = a.take("fill_with", Value::none()), all = list_of(value);
  List batches;
  for (int64_t at = 0; at < all.length(); at += size) {
    const Value batch = slice_of(all, at, at + size, 1);
    const int64_t lacking = fill.is(Kind::none) ? 0 : size - batch.length();
    batches.push_back(calculate("+", batch, calculate("*", List{fill}, lacking)));
  }
  return {std::move(batches), Kind::generator};
}

/// These filters take whatever is false, such as none, for an empty list.
List items_if_true(const Value& value) { return value.is_true() ? list_of(value) : List(); }

Value map_filter(const Value& value, Arguments& a) {
  List items = items_if_true(value);
  if (a.positional.empty()) {
    const Value path = a.take("attribute"), fallback = a.take("default", Value::none());
    for (Value& item : items) item = at_path(item, path, fallback);
  } else {
    const Value name = a.take("filter");
    const Arguments rest = a.rest();
    for (Value& item : items) item = apply_filter(name.string(), item, rest);
  }
  return {std::move(items), Kind::generator};
}

template <bool kKeeps, bool kHasPath>
Value select_filter(const Value& value, Arguments& a) {
  const Value path = kHasPath ? a.take("attribute") : Value::none();
  const std::optional<Value> test = a.take_if_given("test");
  const Arguments rest = a.rest();
  List items = items_if_true(value);
  std::erase_if(items, [&](const Value& item) {
    const Value tested = at_path(item, path);
    return (test ? apply_test(test->string(), tested, rest) : tested.is_true()) != kKeeps;
  });
  return {std::move(items), Kind::generator};
}

Value length_filter(const Value& value, Arguments& /*a*/) { return value.length(); }

}  // namespace

const Builtins& list_filters() {
  static const Builtins kFilters = {
      {"batch", batch_filter},
      {"count", length_filter},
      {"dictsort", dictsort_filter},
      {"first", [](auto& v, auto&) { return Cursor(v).next().value_or(no_item()); }},
      {"items", items_filter},
      {"join", join_filter},
      {"last", last_filter},
      {"length", length_filter},
      {"list", [](auto& v, auto&) -> Value { return list_of(v); }},
      {"map", map_filter},
      {"max", extreme_filter<true>},
      {"min", extreme_filter<false>},
      {"reject", select_filter<false, false>},
      {"rejectattr", select_filter<false, true>},
      {"reverse", reverse_filter},
      {"select", select_filter<true, false>},
      {"selectattr", select_filter<true, true>},
      {"sort", sort_filter},
      {"sum", sum_filter},
      {"unique", unique_filter}};
  return kFilters;
}

}  // namespace backspool::jinja
