#include "framework/data/corpus.h"

#include <omp.h>

#include <algorithm>
#include <exception>

#include "framework/core/reporting.h"
#include "framework/data/documents.h"
#include "framework/data/token_file.h"
#include "framework/io/text.h"

namespace backspool {
namespace {

constexpr size_t kPartBytes = 256 << 10, kLongestPart = 4 << 20;

/// The first safe place to cut `text`, from `first` on; its size if there is none. From
/// `kLongestPart` on, places within words are tried too.
size_t find_cut(std::string_view text, size_t first, const Tokenizer& tokenizer) {
  constexpr std::string_view kSpace = " \t\r\n";
  constexpr size_t kMargin = 1024;
  const auto is_space = [&](size_t at) { return kSpace.find(text[at]) != std::string_view::npos; };
  for (size_t at = first, tries = 0; at + kMargin < text.size() && tries < 1000; ++at) {
    // Before or after a lone white space, no pattern looks far.
    const bool is_likely = is_space(at) ? !is_space(at - 1) && !is_space(at + 1)
                                        : text[at - 1] == '\n' && !is_space(at - 2);
    if (!is_likely && at < kLongestPart) continue;
    if (++tries; tokenizer.can_cut(text, at)) return at;
  }
  return text.size();
}

[[noreturn]] void refuse_character(const UnknownCharacter& error, const DocumentPiece& part) {
  const size_t at = part.text.find(error.character);
  if (at == std::string::npos && error.character == "\n") {
    refuse("{}: the tokenizer has neither EOS nor a newline to end a document with; use one file",
           part.place);
  }
  const int64_t line = part.line + std::ranges::count(part.text.substr(0, at), '\n');
  refuse("{}{}: {}; remove it, or use another tokenizer", part.place,
         part.line > 0 && at != std::string::npos ? fmt::format(":{}", line) : "", error.what());
}

/// Cuts documents into parts that can be encoded apart, and encodes a batch of them at a time.
class CorpusEncoder {
 public:
  CorpusEncoder(const Tokenizer& tokenizer, const DataRules& rules, int64_t expected_bytes,
                const std::function<void(std::span<const int32_t>)>& use)
      : tokenizer_(tokenizer),
        rules_(rules),
        use_(use),
        start_(document_start(tokenizer, rules)),
        progress_("tokenizing", "MiB", expected_bytes >> 20) {}

  void add(const DataFile& file) {
    const bool has_ends = has_document_ends(file, rules_, tokenizer_.eos() >= 0);
    DocumentPiece held;
    for_each_piece(file, rules_, tokenizer_.takes_any_bytes(), [&](DocumentPiece piece) {
      if (piece.conversation) {
        throw UnexpectedConversation(
            fmt::format("{}: this is a conversation, which a token file cannot hold; give the file "
                        "to train as it is",
                        piece.place));
      }
      count_.bytes += std::ssize(piece.text);
      count_.documents += piece.is_first ? 1 : 0;
      const bool is_last = piece.is_last;
      size_t first = kPartBytes;
      if (piece.is_first) {
        if (!file.holds_records() && !has_noted_saving_) note_saving(piece);
        held = std::move(piece);
      } else {
        first = std::max(first, held.text.size());
        held.text += piece.text;
      }
      std::string_view rest = held.text;
      for (size_t cut = 0; (cut = cut_in(held, rest, first)) < rest.size();
           first = kPartBytes, rest.remove_prefix(cut)) {
        const std::string_view text = rest.substr(0, cut);
        push(
            {std::string(text), std::exchange(held.is_first, false), false, held.place, held.line});
        if (held.line > 0) held.line += std::ranges::count(text, '\n');
      }
      held.text.erase(0, held.text.size() - rest.size());
      held.is_last = has_ends;
      if (is_last) push(std::exchange(held, {}));
    });
  }

  TextCount finish() {
    encode_batch();
    return count_;
  }

 private:
  /// Names the first text file whose tokens depend on how it was saved.
  void note_saving(const DocumentPiece& start) {
    const std::string& text = start.text;
    const auto has = [&](std::string_view part) { return text.find(part) != std::string::npos; };
    std::string_view oddity = has("\r") && !has("\n") ? "ends its lines with CR" : "";
    if (tokenizer_.takes_any_bytes()) {
      if (has("\r\n")) oddity = "ends its lines with CRLF";
      if (valid_length(text) < text.size() || has({"\0", 1})) oddity = "is not UTF-8 text";
    }
    has_noted_saving_ = !oddity.empty();
    if (has_noted_saving_)
      note_once(fmt::format("note: {} {}, and is tokenized as it is", start.place, oddity));
  }

  /// Trying a cut encodes the text around it. `rest` is what is left of `held`.
  size_t cut_in(const DocumentPiece& held, std::string_view rest, size_t first) const try {
    return find_cut(rest, first, tokenizer_);
  } catch (const UnknownCharacter& error) {
    refuse_character(error, {.text = std::string(rest), .place = held.place, .line = held.line});
  }

  /// Here `is_last` says that the end of a document is to be marked.
  void push(DocumentPiece part) {
    batch_bytes_ += part.text.size() + part.place.size() + sizeof(part);
    batch_.push_back(std::move(part));
    if (batch_bytes_ >= 8 * kPartBytes * omp_get_max_threads()) encode_batch();
  }

  std::vector<int32_t> encode(const DocumentPiece& part) const try {
    std::vector<int32_t> ids;
    tokenizer_.encode_part(part.text, part.is_first ? Origin::start : Origin::continued, ids);
    const bool has_end = !ids.empty() && ids.back() == tokenizer_.eos();
    if (part.is_first && std::ranges::mismatch(start_, ids).in1 != start_.end())
      ids.insert(ids.begin(), start_.begin(), start_.end());
    if (!part.is_last || has_end) return ids;
    if (tokenizer_.eos() >= 0) {
      ids.push_back(tokenizer_.eos());
    } else {
      tokenizer_.encode_part("\n", Origin::continued, ids);
    }
    return ids;
  } catch (const UnknownCharacter& error) {
    refuse_character(error, part);
  }

  void encode_batch() {
    std::vector<std::vector<int32_t>> results(batch_.size());
    std::vector<std::exception_ptr> failures(batch_.size());
#pragma omp parallel for schedule(dynamic)
    for (size_t i = 0; i < batch_.size(); ++i) {
      try {
        results[i] = encode(batch_[i]);
      } catch (...) {
        failures[i] = std::current_exception();
      }
    }
    std::vector<int32_t> all;
    for (size_t i = 0; i < batch_.size(); ++i) {
      if (failures[i]) std::rethrow_exception(failures[i]);
      all.insert(all.end(), results[i].begin(), results[i].end());
    }
    use_(all);
    batch_.clear();
    batch_bytes_ = 0;
    check_stop();
    progress_.update(count_.bytes >> 20);
  }

  const Tokenizer& tokenizer_;
  const DataRules& rules_;
  const std::function<void(std::span<const int32_t>)>& use_;
  std::vector<int32_t> start_;
  Progress progress_;
  TextCount count_;
  std::vector<DocumentPiece> batch_;
  size_t batch_bytes_ = 0;
  bool has_noted_saving_ = false;
};

/// About how much text the files hold; 0 if their sizes do not tell.
int64_t expected_bytes(std::span<const DataFile> files) {
  int64_t total = 0;
  for (const DataFile& file : files) {
    std::error_code unknown;
    total += static_cast<int64_t>(fs::file_size(file.path, unknown));
    if (unknown || file.format == DataFormat::parquet || has_packed_name(file.path)) return 0;
  }
  return total;
}

}  // namespace

std::vector<int32_t> document_start(const Tokenizer& tokenizer, const DataRules& rules) {
  if (rules.add_bos == "false") return {};
  if (rules.add_bos == "auto" || !tokenizer.prefix().empty()) return tokenizer.prefix();
  // GPT-2's one special token is both.
  const int32_t bos = tokenizer.bos() >= 0 ? tokenizer.bos() : tokenizer.eos();
  if (bos < 0) refuse("add_bos is true, but the tokenizer has no BOS; set it to false");
  return {bos};
}

TextCount encode_files(std::span<const DataFile> files, const Tokenizer& tokenizer,
                       const DataRules& rules,
                       const std::function<void(std::span<const int32_t>)>& use) {
  CorpusEncoder encoder(tokenizer, rules, expected_bytes(files), use);
  for (const DataFile& file : files) encoder.add(file);
  const TextCount count = encoder.finish();
  if (count.documents > 0 && count.bytes == 0) {
    refuse("{} has no text: {} is empty in every record; set text_field to another",
           files[0].path.string(), excerpt(rules.text_field));
  }
  return count;
}

Corpus load_corpus(std::span<const DataFile> files, const Tokenizer* tokenizer,
                   const DataRules& rules, int64_t vocab_size) {
  Corpus corpus;
  while (!files.empty()) {
    const std::string name = files[0].path.string();
    const size_t texts = std::ranges::find_if(files, &DataFile::holds_tokens) - files.begin();
    const auto append = [&](std::span<const int32_t> ids) {
      if (!ids.empty() && std::ranges::max(ids) >= vocab_size) {
        refuse("{}{} gives token id {}, past the model's vocabulary of {}", name,
               texts > 1 ? " or a file after it" : "", std::ranges::max(ids), vocab_size);
      }
      corpus.tokens.append(ids);
    };
    if (texts == 0) {
      corpus.tokens.append_file(std::make_shared<const TokenFile>(files[0], vocab_size, tokenizer));
    } else if (tokenizer == nullptr) {
      refuse("{} is text, but the model has no tokenizer; use token files", name);
    } else {
      corpus.documents += encode_files(files.first(texts), *tokenizer, rules, append).documents;
    }
    files = files.subspan(std::max<size_t>(texts, 1));
  }
  return corpus;
}

}  // namespace backspool
