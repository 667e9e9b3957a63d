#include "framework/grammar/schema.h"

#include <algorithm>

#include "framework/core/error.h"
#include "framework/core/reporting.h"
#include "framework/io/json.h"
#include "framework/io/text.h"

namespace backspool {
namespace {

constexpr size_t kLargestSchema = 128 << 10, kMostSchemaParts = 64, kMostExclusiveBranches = 64;

void expect_keyword(bool is_right, const char* keyword, const JsonValue& value) {
  if (!is_right) refuse("the schema's {} cannot be {}", keyword, excerpt(json_text(value)));
}

std::string json_type_of(const JsonValue& value) {
  if (!value.is_number()) return value.type_name();
  return value.get<double>() == std::floor(value.get<double>()) ? "integer" : "number";
}

/// Null if `object` has no such member.
const JsonValue* schema_member(const JsonValue& object, const std::string& key) {
  const auto place = object.find(key);
  return place == object.end() ? nullptr : &*place;
}

/// The list of an array's first items, and the schema of the rest, in either draft's keywords.
std::pair<const JsonValue*, const JsonValue*> items_of_schema(const JsonValue& part) {
  const JsonValue *items = schema_member(part, "items"),
                  *first = schema_member(part, "prefixItems");
  if (items != nullptr && items->is_array()) return {items, schema_member(part, "additionalItems")};
  if (first != nullptr) expect_keyword(first->is_array(), "prefixItems", *first);
  return {first, items};
}

}  // namespace

JsonValue parse_schema(std::string_view text, const std::string& place) {
  if (text.size() > kLargestSchema)
    refuse("{} has {} bytes, and the limit is {}", place, text.size(), kLargestSchema);
  Json::parse(text, place);
  JsonValue schema = JsonValue::parse(text);
  if (!schema.is_object() && !schema.is_boolean()) refuse("{} must be a JSON object", place);
  return schema;
}

Schema Schema::with(const JsonValue& part) const {
  Schema more = *this;
  more.add(part);
  return more;
}

void Schema::add(const JsonValue& part) {
  if (!part.is_object() && !part.is_boolean())
    refuse("the schema has {} where a schema belongs", excerpt(json_text(part)));
  if (part == true || std::ranges::count(parts_, &part) > 0) return;
  if (parts_.size() >= kMostSchemaParts)
    refuse("the schema joins more than {} schemas for one value", kMostSchemaParts);
  parts_.push_back(&part);
  if (const JsonValue* reference = schema_member(part, "$ref")) {
    expect_keyword(reference->is_string(), "$ref", *reference);
    const std::string path = reference->get<std::string>();
    const JsonValue* target = nullptr;
    try {
      if (path.starts_with('#'))
        target = &root_->at(JsonValue::json_pointer(percent_decoded(path.substr(1))));
    } catch (const JsonValue::exception&) {
      target = nullptr;
    }
    if (target == nullptr)
      refuse("the $ref {} points to nothing within the schema; write it as #/$defs/NAME",
             excerpt(path));
    add(*target);
  }
  if (const JsonValue* others = schema_member(part, "allOf")) {
    expect_keyword(others->is_array(), "allOf", *others);
    for (const JsonValue& other : *others) add(other);
  }
}

std::vector<const JsonValue*> Schema::all(const char* keyword) const {
  std::vector<const JsonValue*> values;
  for (const JsonValue* part : parts_) {
    if (const JsonValue* value = schema_member(*part, keyword)) values.push_back(value);
  }
  return values;
}

void Schema::refuse_any(std::initializer_list<const char*> keywords, std::string_view when) const {
  for (const char* keyword : keywords) {
    if (!all(keyword).empty())
      refuse("the schema's {} cannot be enforced{}; leave it out", keyword, when);
  }
}

int64_t Schema::at_least(const char* keyword) const {
  double least = 0;
  for (const JsonValue* value : all(keyword)) {
    expect_keyword(value->is_number() && *value >= 0 && *value < StringRule::kUnbounded, keyword,
                   *value);
    least = std::max(least, value->get<double>());
  }
  return static_cast<int64_t>(std::ceil(least));
}

int64_t Schema::at_most(const char* keyword) const {
  double most = StringRule::kUnbounded;
  for (const JsonValue* value : all(keyword)) {
    expect_keyword(value->is_number() && *value >= 0, keyword, *value);
    most = std::min(most, value->get<double>());
  }
  return static_cast<int64_t>(most);
}

std::optional<std::vector<Schema>> Schema::branches() const {
  for (const char* keyword : {"anyOf", "oneOf"}) {
    for (const JsonValue* list : all(keyword)) {
      if (std::ranges::count(parts_, list) > 0) continue;
      expect_keyword(list->is_array(), keyword, *list);
      const bool is_exclusive = keyword == std::string_view("oneOf");
      if (is_exclusive && list->size() > kMostExclusiveBranches)
        refuse("the schema's oneOf has more than {} branches; use anyOf", kMostExclusiveBranches);
      Schema rest = *this;
      rest.parts_.push_back(list);
      std::vector<Schema> chosen;
      for (const JsonValue& branch : *list) {
        const Schema next = rest.with(branch);
        if (is_exclusive &&
            !std::ranges::all_of(chosen, [&](const Schema& s) { return s.excludes(next, 0); })) {
          refuse(
              "the schema's oneOf cannot be enforced, since a value may fit two of its "
              "branches; use anyOf");
        }
        chosen.push_back(next);
      }
      return chosen;
    }
  }
  return std::nullopt;
}

bool Schema::excludes(const Schema& other, int depth) const {
  std::set<std::string> shared = types();
  std::erase_if(shared, [theirs = other.types()](auto& type) { return !theirs.contains(type); });
  if (shared.empty()) return true;
  Schema both = *this;
  both.parts_.insert(both.parts_.end(), other.parts_.begin(), other.parts_.end());
  if (const auto values = both.constants()) return values->empty();
  if (depth > 0 || shared != std::set<std::string>{"object"}) return false;
  return std::ranges::any_of(both.property_names(), [&](const std::string& name) {
    return both.is_required(name) && property(name).excludes(other.property(name), depth + 1);
  });
}

std::set<std::string> Schema::types() const {
  static const std::set<std::string> kAll = {"array",  "boolean", "integer", "null",
                                             "number", "object",  "string"};
  if (std::ranges::any_of(parts_, &JsonValue::is_boolean)) return {};
  std::set<std::string> left = kAll;
  for (const JsonValue* type : all("type")) {
    std::set<std::string> named;
    for (const JsonValue& name : type->is_array() ? *type : JsonValue::array({*type})) {
      expect_keyword(name.is_string() && kAll.contains(name.get<std::string>()), "type", name);
      named.insert(name.get<std::string>());
    }
    if (named.contains("number")) named.insert("integer");
    std::erase_if(left, [&](const std::string& name) { return !named.contains(name); });
  }
  return left;
}

std::set<std::string> Schema::possible_types() const {
  std::set<std::string> possible;
  std::vector<Schema> open = {*this};
  for (size_t seen = 0; !open.empty(); ++seen) {
    if (seen > kMostSchemaParts * kMostExclusiveBranches) return types();
    const Schema next = open.back();
    open.pop_back();
    if (const auto more = next.branches()) {
      open.insert(open.end(), more->begin(), more->end());
    } else if (const auto values = next.constants()) {
      for (const JsonValue& value : *values) possible.insert(json_type_of(value));
    } else {
      possible.merge(next.types());
    }
  }
  return possible;
}

bool Schema::allows(const JsonValue& constant) const {
  if (!types().contains(json_type_of(constant))) return false;
  if (constant.is_number()) {
    refuse_any({"multipleOf"}, " beside enum or const");
    return numbers().has(constant.get<long double>());
  }
  if (constant.is_string()) {
    refuse_any({"pattern"}, " beside enum or const");
    const int64_t length = std::ranges::count_if(constant.get_ref<const std::string&>(),
                                                 [](char c) { return (c & 0xc0) != 0x80; });
    return length >= at_least("minLength") && length <= at_most("maxLength");
  }
  if (constant.is_structured()) {
    refuse_any({"properties", "required", "additionalProperties", "patternProperties",
                "propertyNames", "minProperties", "maxProperties", "items", "prefixItems",
                "minItems", "maxItems", "uniqueItems", "contains"},
               " beside enum or const");
  }
  return true;
}

std::optional<std::vector<JsonValue>> Schema::constants() const {
  std::vector<std::vector<JsonValue>> lists;
  for (const JsonValue* value : all("const")) lists.emplace_back(1, *value);
  for (const JsonValue* list : all("enum")) {
    expect_keyword(list->is_array(), "enum", *list);
    lists.emplace_back(list->begin(), list->end());
  }
  if (lists.empty()) return std::nullopt;
  std::vector<JsonValue> left = std::move(lists.back());
  lists.pop_back();
  for (const std::vector<JsonValue>& list : lists) {
    const std::set<nlohmann::json> theirs(list.begin(), list.end());
    std::erase_if(left, [&](const JsonValue& value) { return !theirs.contains(value); });
  }
  std::erase_if(left, [&](const JsonValue& value) { return !allows(value); });
  return left;
}

NumberRange Schema::numbers() const {
  const auto tightest = [&](const char* plain, const char* exclusive, long double sign) {
    NumberBound bound{-HUGE_VALL};
    for (const JsonValue* part : parts_) {
      const JsonValue* flag = schema_member(*part, exclusive);  // In draft 4, it is a boolean.
      for (const char* keyword : {plain, exclusive}) {
        const JsonValue* value = schema_member(*part, keyword);
        if (value == nullptr || (value == flag && flag->is_boolean())) continue;
        expect_keyword(value->is_number(), keyword, *value);
        const NumberBound given{sign * value->get<long double>(),
                                value == flag || (flag != nullptr && *flag == true)};
        if (given.value > bound.value || (given.value == bound.value && given.is_exclusive))
          bound = given;
      }
    }
    return NumberBound{sign * bound.value, bound.is_exclusive};
  };
  return {tightest("minimum", "exclusiveMinimum", 1), tightest("maximum", "exclusiveMaximum", -1),
          !types().contains("number")};
}

StringRule Schema::strings() const {
  StringRule rule{
      .searches = true, .shortest = at_least("minLength"), .longest = at_most("maxLength")};
  for (const JsonValue* pattern : all("pattern")) {
    expect_keyword(pattern->is_string(), "pattern", *pattern);
    if (rule.pattern && *pattern != *rule.pattern) refuse_any({"pattern"}, " twice for one value");
    rule.pattern = pattern->get<std::string>();
  }
  return rule;
}

std::vector<std::string> Schema::property_names() const {
  std::vector<std::string> names;
  std::set<std::string> seen;
  for (const JsonValue* properties : all("properties")) {
    expect_keyword(properties->is_object(), "properties", *properties);
    for (const auto& entry : properties->items()) {
      if (seen.insert(entry.key()).second) names.push_back(entry.key());
    }
  }
  for (const JsonValue* list : all("required")) {
    expect_keyword(list->is_array() && std::all_of(list->begin(), list->end(),
                                                   [](auto& name) { return name.is_string(); }),
                   "required", *list);
    for (const JsonValue& name : *list) {
      if (seen.insert(name.get<std::string>()).second) names.push_back(name.get<std::string>());
    }
  }
  return names;
}

bool Schema::is_required(const std::string& name) const {
  return std::ranges::any_of(all("required"), [wanted = JsonValue(name)](const JsonValue* list) {
    return std::find(list->begin(), list->end(), wanted) != list->end();
  });
}

Schema Schema::property(const std::optional<std::string>& name) const {
  Schema value(root_, {});
  for (const JsonValue* part : parts_) {
    const JsonValue* listed = schema_member(*part, "properties");
    const JsonValue* own = name && listed != nullptr ? schema_member(*listed, *name) : nullptr;
    // The only keys that are written beside patternProperties match its one pattern.
    const JsonValue* patterns = schema_member(*part, "patternProperties");
    if (patterns != nullptr && !patterns->empty()) {
      if (name || patterns->size() > 1 || !patterns->is_object())
        refuse_any({"patternProperties"}, " beside other properties or patterns");
      own = &patterns->front();
    }
    if (own == nullptr) own = schema_member(*part, "additionalProperties");
    if (own != nullptr) value.add(*own);
  }
  return value;
}

Schema Schema::key() const {
  Schema name(root_, {});
  for (const JsonValue* part : all("propertyNames")) name.add(*part);
  return name;
}

int64_t Schema::tuple_length() const {
  int64_t length = 0;
  for (const JsonValue* part : parts_) {
    if (const JsonValue* first = items_of_schema(*part).first)
      length = std::max(length, std::ssize(*first));
  }
  return length;
}

Schema Schema::item(int64_t place) const {
  Schema value(root_, {});
  for (const JsonValue* part : parts_) {
    const auto [first, rest] = items_of_schema(*part);
    const JsonValue* own = first != nullptr && place < std::ssize(*first) ? &(*first)[place] : rest;
    if (own != nullptr) value.add(*own);
  }
  return value;
}

}  // namespace backspool
