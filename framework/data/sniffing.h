// What a file's start looks like. That never decides its format, but it can object to one.
#pragma once

#include <string_view>

#include "framework/data/format.h"

namespace backspool {

/// Refuses a file that starts like a well-known format that is not the one it is read as.
void refuse_foreign_format(const DataFile& file, std::string_view start);

/// The checks for a file that is read as text, on its first bytes and on its first text. If its
/// name settled that it is text, a doubt is only noted.
void check_not_binary(const DataFile& file, std::string_view start);
void check_prose(const DataFile& file, std::string_view start, std::string_view text_field);

/// The check for a token file with no header.
void check_not_text(const DataFile& file, std::string_view start);

/// Excel's first line, such as "sep=;".
bool has_stated_separator(std::string_view start);
bool is_web_page(std::string_view start);

}  // namespace backspool
