#include "framework/data/tokenizer/tokenizer.h"

#include "framework/data/text.h"

namespace backspool {
namespace {

constexpr std::string_view kSpaceMarker = "\u2581";

constexpr size_t kLongestTemplate = 256;

}  // namespace

Tokenizer::Tokenizer(Files files, const Json& description, const std::string& place)
    : files_(std::move(files)),
      normalizer_(description["normalizer"]),
      splitter_(description["pre_tokenizer"]),
      bpe_(description["model"], splitter_.is_byte_level()),
      pieces_(bpe_.tokens()) {
  // SentencePiece-style files make a whole text one word, but their merges rarely need that.
  if (!splitter_.is_byte_level() && bpe_.has_merges() && bpe_.always_breaks_before(kSpaceMarker)) {
    splitter_.break_before_runs(std::string(kSpaceMarker));
  }
  read_added_tokens(description["added_tokens"]);
  read_template(description["post_processor"]);
  read_decoder(description["decoder"]);
  read_settings(place);
}

void Tokenizer::read_added_tokens(const Json& list) {
  const std::vector<Json> entries = list.items();
  for (const Json& entry : entries) {
    AddedToken token{entry["content"].string(),
                     Bpe::id_in(entry["id"], bpe_.tokens().size() + entries.size()),
                     entry["single_word"].boolean(false), entry["lstrip"].boolean(false),
                     entry["rstrip"].boolean(false)};
    pieces_.resize(std::max<size_t>(pieces_.size(), token.id + 1));
    pieces_[token.id] = token.text;
    added_ids_[token.text] = token.id;
    const bool is_normalized = entry["normalized"].boolean(false);
    if (is_normalized) token.text = normalizer_(token.text, Origin::start);
    (is_normalized ? normalized_tokens_ : raw_tokens_).add(std::move(token));
  }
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

void Tokenizer::read_settings(const std::string& place) {
  const auto settings_in = [&](const char* name) {
    return files_.contains(name)
               ? Json::parse(files_.at(name), fmt::format("{} of {}", name, place))
               : Json();
  };
  const Json config = settings_in("tokenizer_config.json"),
             specials = settings_in("special_tokens_map.json");
  const auto special = [&](const char* key, std::initializer_list<std::string_view> usual) {
    const Json named = config[key] ? config[key] : specials[key];
    if (named) return added_token(named.is_object() ? named["content"].string() : named.string());
    for (const std::string_view text : usual) {
      if (added_token(text) >= 0) return added_token(text);
    }
    return -1;
  };
  eos_ = special("eos_token", {"<|endoftext|>", "<|end_of_text|>", "</s>"});
  bos_ = prefix_.empty() ? special("bos_token", {}) : prefix_[0];
  const Json chat = config["chat_template"];
  if (files_.contains("chat_template.jinja")) {
    chat_template_ = files_.at("chat_template.jinja");
  } else if (chat.is_array()) {
    for (const Json& named : chat.items()) {
      if (named["name"].string() == "default") chat_template_ = named["template"].string();
    }
  } else {
    chat_template_ = chat.string("");
  }
}

std::vector<int32_t> Tokenizer::encode(std::string_view text, bool add_special) const {
  std::vector<int32_t> ids;
  if (add_special) ids = prefix_;
  encode_part(text, Origin::start, ids);
  if (add_special) ids.insert(ids.end(), suffix_.begin(), suffix_.end());
  return ids;
}

void Tokenizer::encode_part(std::string_view text, Origin origin, std::vector<int32_t>& ids) const {
  const Splitter::Sink take_word = [&](std::string_view word, Origin) { bpe_.encode(word, ids); };
  const auto take_token = [&](int32_t id) {
    ids.push_back(id);
    origin = Origin::after_token;
  };
  raw_tokens_.split(text, [&](std::string_view raw, int32_t raw_id) {
    if (raw_id >= 0) return take_token(raw_id);
    normalized_tokens_.split(normalizer_(raw, origin), [&](std::string_view plain, int32_t id) {
      if (id >= 0) return take_token(id);
      splitter_(plain, origin, take_word);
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

uint64_t Tokenizer::fingerprint() const {
  uint64_t hash = 0;
  for (const std::string& piece : pieces_) hash = checksum(piece, hash);
  return hash | 1;
}

void Tokenizer::save(const fs::path& folder) const {
  for (const auto& [name, contents] : files_) write_file(folder / name, contents);
}

}  // namespace backspool
