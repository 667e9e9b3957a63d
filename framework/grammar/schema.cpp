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

std::string schema_text(const JsonValue& object, const std::string& key) {
  const JsonValue* value = schema_member(object, key);
  return value != nullptr && value->is_string() ? value->get<std::string>() : "";
}

void survey_schema(SchemaDocument& document, const JsonValue& part, const JsonValue* base) {
  const std::string dialect = schema_text(part, "$schema");
  for (const int draft : {3, 4, 6, 7, 2019}) {
    if (dialect.find(fmt::format("{:02}{}", draft, draft > 7 ? "-09/" : "/schema")) != dialect.npos)
      document.draft = std::min(document.draft, draft);
  }
  const std::string id = schema_text(part, document.draft <= 4 ? "id" : "$id");
  const bool refers = part.contains("$ref");
  if (!id.empty() && id[0] != '#' && (!refers || document.draft > 7)) base = &part;
  if (refers) document.bases[&part] = base;
  if (!part.is_structured()) return;
  for (const JsonValue& inner : part) survey_schema(document, inner, base);
}

/// `text` is JSON.
std::set<double> rounded_integers(std::string_view text) {
  std::set<double> rounded;
  for (size_t at = 0; (at = text.find_first_of("\"-0123456789", at)) != text.npos;) {
    if (text[at] == '"') {
      at = end_of_json_string(text, at) + 1;
      continue;
    }
    const std::string_view word =
        text.substr(at, text.find_first_not_of("+-.0123456789Ee", at) - at);
    const JsonValue number = JsonValue::parse(word);
    if (number.is_number_float() && word.find_first_of(".Ee") == word.npos)
      rounded.insert(number.get<double>());
    at += word.size();
  }
  return rounded;
}

}  // namespace

SchemaDocument::SchemaDocument(std::string_view text, Effort& work) : effort(work) {
  if (text.size() > kLargestSchema)
    refuse("the schema has {} bytes, and the limit is {}", text.size(), kLargestSchema);
  Json::parse(text, "the schema");
  root = JsonValue::parse(text);
  if (!root.is_object() && !root.is_boolean()) refuse("the schema must be a JSON object");
  survey_schema(*this, root, &root);
  rounded = rounded_integers(text);
}

Schema Schema::with(const JsonValue& part) const {
  Schema more = *this;
  more.add(part);
  return more;
}

void Schema::add(const JsonValue& part) {
  document_->effort.spend(1);
  if (!part.is_object() && !part.is_boolean())
    refuse("the schema has {} where a schema belongs", excerpt(json_text(part)));
  if (part == true || std::ranges::count(parts_, &part) > 0) return;
  if (parts_.size() >= kMostSchemaParts)
    refuse("the schema joins more than {} schemas for one value", kMostSchemaParts);
  parts_.push_back(&part);
  if (const JsonValue* reference = schema_member(part, "$ref")) {
    expect_keyword(reference->is_string(), "$ref", *reference);
    const std::string path = reference->get<std::string>();
    const JsonValue *base = document_->bases.at(&part), *target = nullptr;
    document_->effort.spend(std::ssize(path));
    try {
      if (path.starts_with('#'))
        target = &base->at(JsonValue::json_pointer(percent_decoded(path.substr(1))));
    } catch (const JsonValue::exception&) {
      target = nullptr;
    }
    if (target == nullptr)
      refuse("the $ref {} points to nothing within {}; write it as #/$defs/NAME", excerpt(path),
             base == &document_->root ? "the schema" : "the part around it that has an $id");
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
    document_->effort.spend(1 + std::ssize(*part) / 8);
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
      std::vector<Schema> chosen, compared;
      for (const JsonValue& branch : *list) {
        chosen.push_back(rest.with(branch));
        if (!is_exclusive) continue;
        const Schema next = chosen.back().undisputed();
        if (!std::ranges::all_of(compared, [&](const Schema& s) { return s.excludes(next, 0); })) {
          refuse(
              "the schema's oneOf cannot be enforced, since a value may fit two of its "
              "branches; use anyOf");
        }
        compared.push_back(next);
      }
      return chosen;
    }
  }
  return std::nullopt;
}

Schema Schema::undisputed() const {
  Schema rest = *this;
  std::erase_if(rest.parts_, [draft = document_->draft](const JsonValue* part) {
    return (draft <= 7 && part->contains("$ref")) || (draft <= 4 && part->contains("const"));
  });
  return rest;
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
    return both.is_required(name) &&
           property(name).undisputed().excludes(other.property(name).undisputed(), depth + 1);
  });
}

std::set<std::string> Schema::types() const {
  static const std::set<std::string> kAll = {"array",  "boolean", "integer", "null",
                                             "number", "object",  "string"};
  if (std::ranges::any_of(parts_, &JsonValue::is_boolean)) return {};
  std::set<std::string> left = kAll;
  document_->effort.spend(std::ssize(kAll));
  for (const JsonValue* type : all("type")) {
    std::set<std::string> named;
    document_->effort.spend(std::ssize(*type));
    for (const JsonValue& name : type->is_array() ? *type : JsonValue::array({*type})) {
      expect_keyword(name.is_string() && kAll.contains(name.get<std::string>()), "type", name);
      named.insert(name.get<std::string>());
    }
    if (named.contains("number")) named.insert("integer");
    std::erase_if(left, [&](const std::string& name) { return !named.contains(name); });
  }
  return left;
}

std::vector<Schema> Schema::leaves() const {
  std::vector<Schema> found, open = {*this};
  while (!open.empty()) {
    Schema next = std::move(open.back());
    open.pop_back();
    document_->effort.spend(kMostSchemaParts);
    if (const auto more = next.branches()) {
      open.insert(open.end(), more->begin(), more->end());
    } else {
      found.push_back(std::move(next));
    }
  }
  return found;
}

std::set<std::string> Schema::possible_types() const {
  std::set<std::string> possible;
  for (const Schema& leaf : leaves()) {
    if (const auto values = leaf.constants()) {
      for (const JsonValue& value : *values) possible.insert(json_type_of(value));
    } else {
      possible.merge(leaf.types());
    }
  }
  return possible;
}

std::set<std::string> Schema::free_types() const {
  std::set<std::string> free;
  for (const Schema& leaf : leaves()) {
    if (leaf.constants()) continue;
    std::set<std::string> own = leaf.types();
    const auto drop = [&](const char* type, std::initializer_list<const char*> keywords) {
      if (std::ranges::any_of(keywords, [&](const char* word) { return !leaf.all(word).empty(); }))
        own.erase(type);
    };
    for (const char* type : {"integer", "number"})
      drop(type, {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"});
    drop("array", {"items", "prefixItems", "minItems", "maxItems"});
    drop("object", {"properties", "required", "additionalProperties", "patternProperties",
                    "propertyNames", "minProperties", "maxProperties"});
    own.erase("string");
    free.merge(own);
  }
  return free;
}

bool Schema::is_rounded(const JsonValue& value) const {
  if (value.is_structured())
    return std::any_of(value.begin(), value.end(), [&](auto& inner) { return is_rounded(inner); });
  return value.is_number_float() && document_->rounded.contains(value.get<double>());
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
  for (const char* keyword : {"const", "enum"}) {
    for (const JsonValue* value : all(keyword)) {
      document_->effort.spend(std::ssize(value->dump()));
      if (is_rounded(*value)) refuse_any({keyword}, " with an integer of more than 64 bits");
    }
  }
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
        NumberBound given{sign * value->get<long double>(),
                          value == flag || (flag != nullptr && *flag == true)};
        if (is_rounded(*value))
          given = {std::nextafter(static_cast<double>(given.value), HUGE_VAL)};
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
      document_->effort.spend(1 + std::ssize(entry.key()));
      if (seen.insert(entry.key()).second) names.push_back(entry.key());
    }
  }
  for (const JsonValue* list : all("required")) {
    expect_keyword(list->is_array() && std::all_of(list->begin(), list->end(),
                                                   [](auto& name) { return name.is_string(); }),
                   "required", *list);
    for (const JsonValue& name : *list) {
      document_->effort.spend(1 + std::ssize(name.get_ref<const std::string&>()));
      if (seen.insert(name.get<std::string>()).second) names.push_back(name.get<std::string>());
    }
  }
  return names;
}

bool Schema::is_required(const std::string& name) const {
  return std::ranges::any_of(all("required"), [&, wanted = JsonValue(name)](const JsonValue* list) {
    document_->effort.spend(std::ssize(*list) / 8);
    return std::find(list->begin(), list->end(), wanted) != list->end();
  });
}

Schema Schema::property(const std::optional<std::string>& name) const {
  Schema value(document_, {});
  for (const JsonValue* part : parts_) {
    const JsonValue* listed = schema_member(*part, "properties");
    if (listed != nullptr) document_->effort.spend(std::ssize(*listed) / 8);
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
  Schema name(document_, {});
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
  Schema value(document_, {});
  for (const JsonValue* part : parts_) {
    const auto [first, rest] = items_of_schema(*part);
    const JsonValue* own = first != nullptr && place < std::ssize(*first) ? &(*first)[place] : rest;
    if (own != nullptr) value.add(*own);
    // Older drafts have no prefixItems, so `items` holds for the first ones too.
    if (document_->draft < 2020 && rest != nullptr && rest == schema_member(*part, "items"))
      value.add(*rest);
  }
  return value;
}

}  // namespace backspool
