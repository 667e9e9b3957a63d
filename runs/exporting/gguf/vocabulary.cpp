#include "runs/exporting/gguf/vocabulary.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>
#include <unordered_map>

#include "framework/chat/chat_template.h"
#include "framework/core/reporting.h"
#include "framework/io/json_writer.h"
#include "framework/io/text.h"
#include "models/families/family.h"
#include "models/hugging_face.h"
#include "runs/exporting/gguf/pipeline.h"

namespace backspool::gguf {
namespace {

using Kind = Pipeline::Kind;

enum TokenType : uint8_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

/// The file has a token for each row of the embedding.
struct Tokens {
  explicit Tokens(int64_t count) {
    for (int64_t id = 0; id < count; ++id) texts.push_back(fmt::format("[PAD{}]", id));
    types.resize(count, kUnused);
  }
  int32_t size() const { return static_cast<int32_t>(texts.size()); }
  bool has(int32_t id) const { return id >= 0 && id < size(); }
  void set(int32_t id, std::string text, TokenType type) {
    if (has(id) && !text.empty()) {
      texts[id] = std::move(text);
      types[id] = type;
    }
  }

  std::vector<std::string> texts;
  std::vector<int32_t> types;
};

std::string spelled(std::string_view bytes) {
  std::string text;
  for (const char byte : bytes) text += spell_byte(byte);
  return text;
}

Tokens tokens_of(const ModelSource& source, const Pipeline& pipeline) {
  const Tokenizer& tokenizer = *source.tokenizer;
  const std::string place = pipeline.model.place(),
                    unknown = pipeline.model["unk_token"].string("");
  Tokens tokens(source.spec.vocab_size);
  if (tokenizer.size() > tokens.size()) {
    note("note: the model has no rows for the tokenizer's last {} tokens, so they are left out",
         tokenizer.size() - tokens.size());
  }
  for (const auto& [text, id] : pipeline.model["vocab"].members()) {
    const bool is_byte = pipeline.kind == Kind::sentencepiece && fallback_byte(text) >= 0;
    tokens.set(static_cast<int32_t>(id.integer(0, INT32_MAX)),
               pipeline.kind == Kind::characters ? spelled(text) : std::string(text),
               is_byte ? kByte : kNormal);
  }
  for (const ListedToken& added : tokenizer.added_tokens()) {
    const auto& [text, id, single_word, strips_left, strips_right] = added.token;
    const char* flag = single_word    ? "single_word"
                       : strips_left  ? "lstrip"
                       : strips_right ? "rstrip"
                       : added.is_normalized && pipeline.prefix == Pipeline::Prefix::everywhere
                           ? "normalized"
                           : nullptr;
    if (flag != nullptr && tokens.has(id)) {
      refuse("{}: the token {} has {}, which GGUF cannot express; set that to false in its files",
             place, excerpt(text), flag);
    }
    tokens.set(id, text, text == unknown ? kUnknown : added.is_special ? kControl : kUserDefined);
  }
  std::set<std::string_view> seen;
  for (const std::string& text : tokens.texts) {
    // llama.cpp reads them as C strings.
    if (!seen.insert(text.c_str()).second)
      refuse("{}: two ids stand for {}; {}", place, excerpt(text), kNotInGguf);
  }
  if (pipeline.kind == Kind::sentencepiece) {
    // It finds a byte by the token for that character too.
    for (int byte = 0; byte < 256; ++byte) {
      const std::string name = fmt::format("<0x{:02X}>", byte);
      if (!seen.contains(name) && !seen.contains(std::string(1, static_cast<char>(byte))))
        refuse("{} has byte_fallback but no {}; {}", place, name, kNotInGguf);
    }
  }
  return tokens;
}

/// Each as its two parts with a space between.
std::vector<std::string> merges_of(const Pipeline& pipeline) {
  std::vector<std::string> merges;
  for (const Json& merge : pipeline.model["merges"].items()) {
    const std::vector<Json> parts = merge.is_string() ? std::vector<Json>() : merge.items();
    merges.push_back(parts.empty() ? merge.string() : parts[0].string() + " " + parts[1].string());
  }
  if (pipeline.kind != Kind::characters) return merges;
  // These put each character together from its bytes. The steps between need not be tokens.
  std::set<std::string> steps;
  for (const auto& [text, id] : pipeline.model["vocab"].members()) {
    for (size_t done = 1; done < character_length(text); ++done)
      steps.insert(spelled(text.substr(0, done)) + " " + spell_byte(text[done]));
  }
  return {steps.begin(), steps.end()};
}

/// SentencePiece joins the pair whose result has the best score, which is the earliest merge's.
std::vector<float> scores_of(const Tokens& tokens, const std::vector<std::string>& merges) {
  std::unordered_map<std::string, float> by_result;
  for (size_t rank = 0; rank < merges.size(); ++rank)
    by_result.emplace(replaced(merges[rank], " ", ""), -static_cast<float>(rank));
  std::vector<float> scores;
  scores.reserve(tokens.texts.size());
  for (const std::string& text : tokens.texts)
    scores.push_back(by_result.contains(text) ? by_result.at(text) : -1e9F);
  return scores;
}

/// How the chat template begins a conversation and ends a reply.
struct ChatEnds {
  explicit ChatEnds(const std::shared_ptr<const Tokenizer>& tokenizer) {
    try {
      const ChatTemplate format(tokenizer);
      end_of_turn = format.end_of_turn();
      Chat chat;
      chat.add("user", "Hi");
      const std::vector<int32_t> ids = format.encode(chat);
      if (!ids.empty()) first = ids[0];
    } catch (const InputError&) {  // There is none, or it is one that only llama.cpp may run.
      return;
    }
  }

  int32_t first = -1, end_of_turn = -1;
};

/// The tokenizer's EOS comes first, because a template's `eos_token` is the file's.
std::vector<int32_t> stops_of(const ModelSource& source, const Tokens& tokens,
                              int32_t end_of_turn) {
  const Json named = source.generation["eos_token_id"];
  std::vector<int32_t> all = named ? token_ids_in(named) : source.spec.eos_tokens, stops;
  all.insert(all.begin(), {source.tokenizer->eos(), end_of_turn});
  for (const int32_t id : all) {
    if (tokens.has(id) && std::ranges::count(stops, id) == 0) stops.push_back(id);
  }
  return stops;
}

/// llama.cpp puts a space at the start and after every added token, or else nowhere.
bool adds_space(const Pipeline& pipeline, bool chat_opens_with_token) {
  using Prefix = Pipeline::Prefix;
  if (pipeline.prefix == Prefix::at_start && chat_opens_with_token) {
    note(
        "note: so that llama.cpp splits chats as this tokenizer does, it adds no space before "
        "text; "
        "begin a plain prompt with one");
    return false;
  }
  if (pipeline.prefix == Prefix::at_start || pipeline.prefix == Prefix::unless_there) {
    note(
        "note: unlike this tokenizer, llama.cpp also adds a space before text that begins with "
        "one{}",
        pipeline.prefix == Prefix::at_start ? " or follows a special token" : "");
  }
  return pipeline.prefix != Prefix::never;
}

/// llama.cpp gives a template only `bos_token` and `eos_token`, and gives it those even where the
/// tokenizer has none and the file's only stand in. So the template sets what else it uses.
std::string with_own_tokens(const std::string& source, const Tokenizer& tokenizer) {
  std::map<std::string, std::string> tokens = {{"bos_token", ""}, {"eos_token", ""}};
  for (const auto& [name, text] : tokenizer.chat_settings().tokens) tokens[name] = text;
  if (tokens["bos_token"] == tokenizer.bytes_of(tokenizer.bos()) && tokenizer.bos() >= 0)
    tokens.erase("bos_token");
  if (tokens["eos_token"] == tokenizer.bytes_of(tokenizer.eos()) && tokenizer.eos() >= 0)
    tokens.erase("eos_token");
  std::string settings;
  for (const auto& [name, text] : tokens) {
    if (source.find(name) != std::string::npos)
      settings += fmt::format("{{% set {} = {} %}}\n", name, JsonValue(text).dump());
  }
  return settings + source;
}

void add_templates(const Tokenizer& tokenizer, Keys& keys) {
  std::vector<std::string> others;
  for (const auto& [name, text] : tokenizer.chat_settings().templates) {
    keys["tokenizer.chat_template" + (name == "default" ? "" : "." + name)] =
        with_own_tokens(text, tokenizer);
    if (name != "default") others.push_back(name);
  }
  if (!others.empty()) keys["tokenizer.chat_templates"] = others;
}

}  // namespace

Vocabulary::Vocabulary(const ModelSource& source) {
  const auto set = [&](const char* key, Value value) {
    keys[fmt::format("tokenizer.ggml.{}", key)] = std::move(value);
  };
  const auto set_id = [&](const char* key, int32_t id) { set(key, static_cast<uint32_t>(id)); };
  if (!source.tokenizer) {
    refuse_unread_tokenizer(source.folder);
    note("note: {} has no tokenizer, so the file works on ids alone", source.name);
    set("model", std::string("no_vocab"));
    return;
  }
  const Tokenizer& tokenizer = *source.tokenizer;
  const bool is_own = is_present(source.folder / "tokenizer.json");
  const std::string place = (is_own ? source.folder : source.base_folder) / "tokenizer.json";
  const Pipeline pipeline(tokenizer, place);
  Tokens tokens = tokens_of(source, pipeline);
  const ChatEnds chat(source.tokenizer);
  const GgufNetwork network = source.spec.family->gguf(source.spec);
  for (const std::string_view text : network.printed_tokens) {
    if (const int32_t id = tokenizer.added_token(text); tokens.has(id))
      tokens.types[id] = kUserDefined;
  }

  std::vector<int32_t> stops = stops_of(source, tokens, chat.end_of_turn);
  adds_token = stops.empty();
  if (adds_token) {
    stops = {tokens.size()};
    tokens.texts.push_back(fmt::format("[EOS{}]", tokens.size()));
    tokens.types.push_back(kControl);
  }
  constexpr std::array kStopKeys = {"eos_token_id", "eot_token_id", "eom_token_id"};
  set("eos_token_ids", stops);  // Ollama's own engine reads this and `eos_token_id`.
  for (size_t i = 0; i < stops.size(); ++i) {
    // llama.cpp prints any other kind of token, even one that it stops at.
    if (tokens.types[stops[i]] == kUserDefined) tokens.types[stops[i]] = kControl;
    if (i < kStopKeys.size()) {
      set_id(kStopKeys[i], stops[i]);
    } else {
      note("note: GGUF names three stop tokens, so llama.cpp may go on past {}",
           excerpt(tokens.texts[stops[i]]));
    }
  }
  const std::array starts = {tokenizer.bos(), source.spec.bos_token, stops[0]};
  const int32_t bos = *std::ranges::find_if(starts, [&](int32_t id) { return tokens.has(id); });
  set_id("bos_token_id", bos);
  for (const auto& [role, key] :
       {std::pair{"unk_token", "unknown_token_id"}, {"pad_token", "padding_token_id"}}) {
    const auto& names = tokenizer.chat_settings().tokens;
    const int32_t id = names.contains(role) ? tokenizer.added_token(names.at(role)) : -1;
    if (tokens.has(id)) set_id(key, id);
  }

  const bool adds_bos = !tokenizer.prefix().empty();
  if (adds_bos && tokenizer.prefix() != std::vector{bos})
    refuse("{}: the post_processor puts more than BOS before a text; {}", place, kNotInGguf);
  set("add_bos_token", adds_bos);
  set("add_eos_token", false);  // It would end every prompt.
  if (adds_bos && chat.first >= 0 && chat.first != bos) {
    note(
        "note: llama.cpp adds a BOS that the chat template lacks; to chat without it, pass it "
        "--override-kv tokenizer.ggml.add_bos_token=bool:false");
  }

  const bool is_sentencepiece = pipeline.kind == Kind::sentencepiece;
  set("model", std::string(is_sentencepiece ? "llama" : "gpt2"));
  set("pre", pipeline.splitter);
  set("clean_spaces", false);
  if (!network.ollama_splitter.empty() && pipeline.splitter != network.ollama_splitter &&
      !pipeline.model["merges"].items().empty()) {
    note(
        "note: Ollama splits any {}'s text as its usual tokenizer does, so its tokens will differ "
        "from this one's; llama.cpp's will not",
        network.name);
  }
  if (is_sentencepiece) {
    set("scores", scores_of(tokens, merges_of(pipeline)));
    set("add_space_prefix",
        adds_space(pipeline, tokens.has(chat.first) &&
                                 tokenizer.added_token(tokens.texts[chat.first]) == chat.first));
  }
  if (!is_sentencepiece || network.ollama_needs_merges) set("merges", merges_of(pipeline));

  std::vector<int32_t> banned = source.generation.banned_tokens(stops);
  for (int32_t id = 0; id < tokens.size(); ++id) {
    if (tokenizer.bytes_of(id).empty()) banned.push_back(id);
  }
  std::erase_if(banned, [&](int32_t id) {
    return !tokens.has(id) || (!adds_token && std::ranges::count(stops, id) > 0);
  });
  if (!banned.empty()) set("suppress_tokens", std::move(banned));
  set("tokens", std::move(tokens.texts));
  set("token_type", std::move(tokens.types));
  add_templates(tokenizer, keys);
}

}  // namespace backspool::gguf
