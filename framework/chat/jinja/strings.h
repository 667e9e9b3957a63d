// What Python's strings do, on UTF-8. A byte that is not UTF-8 counts as a character.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "framework/chat/jinja/value.h"

namespace backspool::jinja {

/// The character that begins at a byte; empty at the end.
std::string_view character_at(std::string_view text, size_t at);
char32_t code_of(std::string_view character);
int64_t count_characters(std::string_view text);
/// The byte at which a character begins, or the text's size.
size_t offset_of(std::string_view text, int64_t character);
/// Like `find`, in time that is linear however the texts repeat.
size_t find_text(std::string_view text, std::string_view part, size_t from = 0);

bool is_space(char32_t code);
bool is_letter(char32_t code);
bool is_digit(char32_t code);
/// A letter or any numeral, such as ⅔.
bool is_alphanumeric(char32_t code);
bool is_printable(char32_t code);
/// Whether it has a letter of that case, and none of the other.
bool has_only_case(std::string_view text, bool upper);

enum class Ends : uint8_t { left, right, both };
/// Without `characters`, white space.
std::string_view strip(std::string_view text, Ends ends = Ends::both,
                       std::optional<std::string_view> characters = {});

enum class Case : uint8_t { lower, upper, capitalized, title };
std::string in_case(std::string_view text, Case wanted);

/// Without a `separator`, at runs of white space. A negative `most` is no limit.
List split(std::string_view text, std::optional<std::string_view> separator, int64_t most);
List split_lines(std::string_view text, bool keeps_ends = false);
std::string replace(std::string_view text, std::string_view from, std::string_view to,
                    int64_t most = -1);
std::string repeat(std::string_view text, int64_t times);
/// `side` is where the text goes: '<', '>' or '^'.
std::string pad(std::string_view text, int64_t width, char side, std::string_view fill = " ");
std::string escape_html(std::string_view text);

}  // namespace backspool::jinja
