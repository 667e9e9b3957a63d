#include "framework/tokenizer/tokenizer.h"

#include <algorithm>
#include <utility>

#include "framework/core/reporting.h"
#include "framework/io/text.h"

namespace backspool {
namespace {

constexpr std::string_view kSpaceMarker = "\u2581";

constexpr size_t kLongestTemplate = 256;

std::string letters_of(std::string_view text) {
  std::string letters = lowered(text);
  std::erase_if(letters, [](char c) { return c < 'a' || c > 'z'; });
  return letters;
}

uint64_t fingerprint_of_pieces(std::span<const std::string> pieces) {
  uint64_t hash = 0;
  for (const std::string& piece : pieces) hash = checksum(piece, hash);
  return hash | 1;
}

}  // namespace

Tokenizer::Tokenizer(const TokenizerFiles& files, const Json& description, const SideFiles& sides)
    : files_(files.texts),
      normalizer_(sides.normalizer),
      splitter_(sides.pre_tokenizer),
      bpe_(description["model"], splitter_.is_byte_level()),
      pieces_(bpe_.tokens()) {
  // SentencePiece-style files make a whole text one word, but their merges rarely need that.
  if (!splitter_.is_byte_level() && bpe_.has_merges() && bpe_.always_breaks_before(kSpaceMarker)) {
    splitter_.break_before_runs(std::string(kSpaceMarker));
  }
  const std::set<int32_t> specials = read_added_tokens(description, sides);
  read_template(description["post_processor"]);
  read_decoder(sides.decoder);
  sides.note_ignored(!prefix_.empty(), !suffix_.empty());

  const std::string eos_name = sides.name_of("eos_token");
  eos_ = eos_name.empty() ? guess_eos(files, specials) : added_token(eos_name);
  bos_ = prefix_.empty() ? added_token(sides.name_of("bos_token")) : prefix_[0];
  std::map<std::string, std::string> names;
  for (const auto& [text, id] : added_ids_) {
    if (id == bos_) names["bos_token"] = text;
    if (id == eos_) names["eos_token"] = text;
  }
  files_["tokenizer_config.json"] = sides.portable_config(names, has_invented_token_);
  chat_settings_ = sides.chat_settings(names);
}

std::set<int32_t> Tokenizer::read_added_tokens(const Json& description, const SideFiles& sides) {
  std::map<std::string, ListedToken> tokens;
  const std::vector<Json> entries = description["added_tokens"].items();
  for (const Json& entry : entries) {
    ListedToken listed = ListedToken::from(entry, false);
    listed.is_normalized = entry["normalized"].boolean(false);
    const int32_t id = listed.token.id =
        Bpe::id_in(entry["id"], bpe_.tokens().size() + entries.size());
    pieces_.resize(std::max<size_t>(pieces_.size(), id + 1));
    pieces_[id] = listed.token.text;
    tokens.emplace(listed.token.text, listed);
  }
  described_size_ = pieces_.size();

  // Whatever id a side file lists, a token keeps the one that it has, or else takes the next.
  const auto place = [&](ListedToken listed) {
    const std::string text = listed.token.text;
    if (text.empty()) return;
    const int64_t id = tokens.contains(text)
                           ? tokens.at(text).token.id
                           : description["model"]["vocab"][text].integer(0, size() - 1, size());
    if (id == size()) pieces_.push_back(text);
    if (listed.token.id >= 0 && listed.token.id != id) {
      note_once(
          fmt::format("note: {} has id {}, as in transformers, and not the {} listed beside {}",
                      excerpt(text), id, listed.token.id, description.place()));
    }
    listed.token.id = static_cast<int32_t>(id);
    tokens[text] = std::move(listed);
  };
  std::ranges::for_each(sides.listed_tokens(), place);
  // No model has a row for an invented token, so it is added only where it moves a later one's id.
  const auto described = tokens;
  std::vector<ListedToken> invented;
  for (const ListedToken& special : sides.special_tokens()) {
    const std::string& text = special.token.text;
    if (described.contains(text)) continue;
    if (special.is_invented) {
      invented.push_back(special);
      continue;
    }
    if (!tokens.contains(text) && !description["model"]["vocab"].has(text)) {
      has_invented_token_ = has_invented_token_ || !invented.empty();
      std::ranges::for_each(std::exchange(invented, {}), place);
    }
    place(special);
  }

  std::set<int32_t> specials;
  const bool splits_specials = sides.splits_special_tokens();
  for (auto& [text, listed] : tokens) {
    if (text.empty()) continue;
    added_ids_[text] = listed.token.id;
    added_tokens_.push_back(listed);
    if (listed.is_special) specials.insert(listed.token.id);
    if (listed.is_special && splits_specials) continue;
    if (listed.is_normalized) listed.token.text = normalizer_(text, Origin::start);
    (listed.is_normalized ? normalized_tokens_ : raw_tokens_).add(std::move(listed.token));
  }
  return specials;
}

void Tokenizer::read_template(const Json& processor) {
  for (const Json& stage : stages_of(processor, "processors")) {
    const std::string type = stage["type"].string();
    if (type == "ByteLevel") continue;
    if (type != "TemplateProcessing")
      stage["type"].refuse_value("that post-processor is not supported");
    std::vector<int32_t>* side = &prefix_;
    for (const Json& item : stage["single"].items()) {
      if (item["Sequence"]) {
        side = &suffix_;
        continue;
      }
      const Json token = stage["special_tokens"][item["SpecialToken"]["id"].string()];
      for (const Json& id : token["ids"].items())
        side->push_back(static_cast<int32_t>(id.integer(0, size() - 1)));
      if (side->size() > kLongestTemplate)
        stage["single"].refuse_value(
            fmt::format("it may add at most {} tokens on a side", kLongestTemplate));
    }
  }
}

void Tokenizer::read_decoder(const Json& decoder) {
  for (const Json& stage : stages_of(decoder, "decoders")) {
    const std::string type = stage["type"].string();
    if (type == "Replace") {
      const std::string from = stage["pattern"]["String"].string(), to = stage["content"].string();
      for (std::string& piece : pieces_) piece = replaced(piece, from, to);
    } else if (type == "Metaspace") {
      const std::string marker = stage["replacement"].string();
      for (std::string& piece : pieces_) piece = replaced(piece, marker, " ");
      strips_space_ =
          stage["add_prefix_space"].boolean(true) && stage["prepend_scheme"].string("") != "never";
    } else if (type == "ByteFallback") {
      for (std::string& piece : pieces_) {
        if (fallback_byte(piece) >= 0) piece.assign(1, static_cast<char>(fallback_byte(piece)));
      }
    } else if (type == "Strip" && stage["content"].string() == " " && stage["stop"].number() == 0) {
      strips_space_ = stage["start"].integer(0, 1) == 1;
    } else if (type != "Fuse" && type != "ByteLevel") {
      stage["type"].refuse_value("that decoder is not supported");
    }
  }
}

int32_t Tokenizer::guess_eos(const TokenizerFiles& files, const std::set<int32_t>& specials) const {
  for (const char* text : {"<|endoftext|>", "<|end_of_text|>", "</s>"}) {
    if (added_token(text) >= 0) return added_token(text);
  }
  const Json ends = files.model["eos_token_id"];
  for (const Json& end : ends.is_array() ? ends.items() : std::vector{ends}) {
    const auto id = static_cast<int32_t>(end.integer(-1, INT32_MAX, -1));
    if (specials.contains(id)) return id;
  }
  if (!suffix_.empty()) return suffix_.back();
  for (const std::string_view name : {"eos", "endoftext", "endofsentence", "endofsequence", "eod",
                                      "eot", "end", "imend", "eotid", "endofturn"}) {
    for (const auto& [text, id] : added_ids_) {
      const bool is_marked = specials.contains(id) || text[0] == '<' || text[0] == '[';
      if (is_marked && letters_of(text) == name) return id;
    }
  }
  if (!specials.empty()) {
    note_once(
        fmt::format("note: {} has no EOS; to give it one, set eos_token in a "
                    "tokenizer_config.json beside it",
                    files.place));
  }
  return -1;
}

std::vector<int32_t> Tokenizer::encode(std::string_view text, bool add_special) const {
  std::vector<int32_t> ids;
  if (add_special) ids = prefix_;
  encode_part(text, Origin::start, ids);
  if (add_special) ids.insert(ids.end(), suffix_.begin(), suffix_.end());
  return ids;
}

void Tokenizer::encode_part(std::string_view text, Origin origin, std::vector<int32_t>& ids,
                            std::string_view seam) const {
  const Splitter::Sink take_word = [&](std::string_view word, Origin) { bpe_.encode(word, ids); };
  const auto take_token = [&](int32_t id) {
    ids.push_back(id);
    origin = Origin::after_token;
  };
  raw_tokens_.split(text, [&](std::string_view raw, int32_t raw_id) {
    if (raw_id >= 0) return take_token(raw_id);
    normalized_tokens_.split(normalizer_(raw, origin), [&](std::string_view plain, int32_t id) {
      if (id >= 0) return take_token(id);
      if (seam.empty()) return splitter_(plain, origin, take_word);
      splitter_(replaced(plain, seam, ""), origin, take_word);
    });
  });
}

bool Tokenizer::can_cut(std::string_view text, size_t at) const {
  constexpr size_t kReach = 256;
  const auto boundary = [&](size_t place) {
    while (place < text.size() && (text[place] & 0xc0) == 0x80) ++place;
    return std::min(place, text.size());
  };
  if (boundary(at) != at) return false;
  if (!bpe_.has_merges() && added_ids_.empty()) return true;
  const size_t begin = boundary(at - std::min(at, kReach)), end = boundary(at + kReach);
  std::vector<int32_t> whole, parts;
  encode_part(text.substr(begin, end - begin), Origin::continued, whole);
  encode_part(text.substr(begin, at - begin), Origin::continued, parts);
  encode_part(text.substr(at, end - at), Origin::continued, parts);
  return whole == parts;
}

std::string_view Tokenizer::bytes_of(int32_t id) const {
  return id >= 0 && id < size() ? std::string_view(pieces_[id]) : std::string_view();
}

std::string Tokenizer::decode(std::span<const int32_t> ids) const {
  std::string text;
  for (const int32_t id : ids) text += bytes_of(id);
  return text.erase(0, strips_space_ && text.starts_with(' ') ? 1 : 0);
}

int32_t Tokenizer::added_token(std::string_view text) const {
  const auto found = added_ids_.find(text);
  return found != added_ids_.end() ? found->second : -1;
}

uint64_t Tokenizer::fingerprint() const { return fingerprint_of_pieces(pieces_); }

bool Tokenizer::has_fingerprint(uint64_t other) const {
  return other == fingerprint() ||
         other == fingerprint_of_pieces(std::span(pieces_).first(described_size_));
}

void Tokenizer::save(const fs::path& folder) const {
  for (const auto& [name, contents] : files_) write_file(folder / name, contents);
}

}  // namespace backspool
