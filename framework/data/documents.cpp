#include "framework/data/documents.h"

#include <algorithm>

#include "framework/core/reporting.h"
#include "framework/data/conversation.h"
#include "framework/data/listing.h"
#include "framework/data/records.h"
#include "framework/data/sniffing.h"

namespace backspool {
namespace {

/// The field's name may be in another letter case.
std::string text_of(const Json& record, const DataRules& rules, DataFormat format) {
  const std::string& field = rules.text_field;
  if (record.is_string()) return record.string();
  if (!record.is_object() || record.has(field)) return record[field].string();
  std::vector<std::string> names;
  for (const auto& [name, value] : record.members()) {
    if (lowered(name) == lowered(field)) return value.string();
    names.push_back(excerpt(name));
  }
  const bool has_header = format == DataFormat::csv || format == DataFormat::tsv;
  refuse(
      "{}: the record has no field {}; {}set text_field, or prompt_field and completion_field, to "
      "what it has: {}",
      record.place(), excerpt(rules.prompt_fields.empty() ? field : rules.prompt_fields[0]),
      has_header ? "put the columns' names in the first row, or " : "",
      names.empty() ? "none" : some_of(names));
}

void note_unused_fields(const DataFile& file, const std::set<std::string>& fields) {
  if (fields.empty()) return;
  std::vector<std::string> names;
  std::ranges::transform(fields, std::back_inserter(names), excerpt);
  note_once(fmt::format(
      "note: the conversations of {} do not use {}; to put a field in the prompt, list it in "
      "prompt_field",
      file.path.string(), some_of(names, kManyNames)));
}

}  // namespace

void for_each_piece(const DataFile& file, const DataRules& rules, bool any_bytes,
                    const std::function<void(DocumentPiece)>& use) {
  if (file.holds_records()) {
    std::set<std::string> unused;
    const auto take = [&](const Json& record) {
      DocumentPiece piece{.place = record.place()};
      if (std::optional<Conversation> found = Conversation::in(record, rules, file.format)) {
        piece.text = found->plain_text();
        unused.insert(found->unused.begin(), found->unused.end());
        piece.conversation = std::make_shared<Conversation>(std::move(*found));
      } else {
        piece.text = text_of(record, rules, file.format);
      }
      use(std::move(piece));
      return true;
    };
    for_each_record(file, take, Conversation::fields(rules));
    return note_unused_fields(file, unused);
  }
  ByteReader bytes(file.path, true);
  check_not_binary(file, bytes.peek(1024));
  TextReader reader(std::move(bytes), {any_bytes, any_bytes});
  std::string text = reader.next();
  check_prose(file, text, rules.text_field);
  int64_t line = 1;
  for (bool is_first = true; !text.empty(); is_first = false) {
    const int64_t next_line = reader.lines_decoded() + 1;
    std::string next = reader.next();
    use({std::move(text), is_first, next.empty(), file.path, std::exchange(line, next_line)});
    text = std::move(next);
  }
}

bool has_document_ends(const DataFile& file, const DataRules& rules, bool has_eos) {
  return file.holds_records() || !file.is_alone || (has_eos && rules.ends_lone_text);
}

std::set<char32_t> characters_in(std::span<const DataFile> files, const DataRules& rules) {
  std::vector<uint8_t> seen(0x110000);
  for (const DataFile& file : files) {
    if (file.holds_tokens()) continue;
    if (fs::is_fifo(file.path)) {
      refuse("{} is a pipe, and the char tokenizer reads its text twice; save it to a file",
             file.path.string());
    }
    for_each_piece(file, rules, false, [&](const DocumentPiece& piece) {
      const std::string_view text = piece.text;
      for (size_t at = 0, length = 1; at < text.size(); at += length) {
        length = (text[at] & 0x80) == 0 ? 1 : character_length(text.substr(at));
        seen[length == 1 ? text[at] : code_point(text.substr(at, length))] = 1;
      }
      if (has_document_ends(file, rules, false)) seen['\n'] = 1;
      check_stop();
    });
  }
  std::set<char32_t> characters;
  for (char32_t code = 0; code < seen.size(); ++code) {
    if (seen[code] != 0) characters.insert(code);
  }
  return characters;
}

}  // namespace backspool
