// Writes JSON, spaced as Python's json module spaces it. Invalid UTF-8 becomes U+FFFD, and a number
// that is not finite becomes null.
#pragma once

#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <vector>

namespace backspool {

/// Its keys stay in the order given. Adding one is linear, so build a large object from a std::map.
using JsonValue = nlohmann::ordered_json;

/// The double that prints as the float does: 0.1, not 0.10000000149011612.
double decimal(float value);
std::vector<double> decimals(std::span<const float> values);

std::string json_text(const JsonValue& value);
inline std::string json_line(const JsonValue& value) { return json_text(value) + "\n"; }
/// An object, with a key on each line.
std::string json_file(const JsonValue& object);

}  // namespace backspool
