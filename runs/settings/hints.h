// What a name that is unknown may have meant, and what to say of a path that is of no use.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace backspool {

/// "; did you mean X?", or nothing if no name is near: within one slip for every four letters.
std::string suggestion(std::string_view word, const std::vector<std::string>& names);

/// The same, but a key of transformers, trl or peft points to the one of `keys` that does its job.
std::string hint_for_key(std::string_view key, const std::vector<std::string>& keys);

/// A path that cannot be used is bad input, and gets a line of refusal. A disk that fails does not.
std::optional<std::string> refusal_for(const std::filesystem::filesystem_error& error);

}  // namespace backspool
