// The documents of a data file, as text. A text file is one, and so is each record.
#pragma once

#include <functional>
#include <memory>
#include <set>
#include <span>
#include <string>

#include "framework/data/format.h"

namespace backspool {

struct Conversation;

/// A record's whole text, or about a megabyte of a text file's.
struct DocumentPiece {
  std::string text;
  bool is_first = true, is_last = true;  ///< Of its document.
  std::string place;                     ///< A record's, or the name of a text file,
  int64_t line = 0;                      ///< and then the line on which this piece begins.
  /// If the record is one. `text` then has its words, for a tokenizer to be made from.
  std::shared_ptr<const Conversation> conversation;
};

/// With `any_bytes`, a text file need not be Unicode, and keeps its CRLFs. An empty one has no
/// document.
void for_each_piece(const DataFile& file, const DataRules& rules, bool any_bytes,
                    const std::function<void(DocumentPiece)>& use);

/// Whether a file's documents are followed by EOS, or under a tokenizer without one, by a newline.
bool has_document_ends(const DataFile& file, const DataRules& rules, bool has_eos);

/// Those that a `char` tokenizer needs for these files. Token files are passed over.
std::set<char32_t> characters_in(std::span<const DataFile> files, const DataRules& rules);

}  // namespace backspool
