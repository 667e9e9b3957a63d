#include "framework/tokenizer/side_files.h"

#include <algorithm>
#include <array>
#include <set>

#include "framework/core/error.h"
#include "framework/core/reporting.h"
#include "framework/io/json_writer.h"
#include "framework/tokenizer/splitter.h"

namespace backspool {
namespace {

/// The class that takes a tokenizer.json as it is.
constexpr std::string_view kPlainClass = "PreTrainedTokenizer";
constexpr const char* kSideConfig = "tokenizer_config.json";
/// In the order in which they get ids.
constexpr std::array kRoles = {"bos_token", "eos_token", "unk_token", "sep_token",
                               "pad_token", "cls_token", "mask_token"};

std::string class_named(const Json& name) {
  const std::string text = name.string("");
  if (text == "TokenizersBackend") return std::string(kPlainClass);
  return text.substr(0, text.size() - (text.ends_with("Fast") ? 4 : 0));
}

std::string_view default_token(std::string_view class_name, std::string_view role) {
  if (class_name == "GemmaTokenizer") {
    for (const std::string_view token : {"<bos>", "<eos>", "<unk>", "<pad>", "<mask>"}) {
      if (role.starts_with(token.substr(1, token.size() - 2))) return token;
    }
    return "";
  }
  if (class_name.ends_with("LlamaTokenizer")) {
    return role == "bos_token"   ? "<s>"
           : role == "eos_token" ? "</s>"
           : role == "unk_token" ? "<unk>"
                                 : "";
  }
  const bool has_one = role == "eos_token" || role == "unk_token" ||
                       role == (class_name == "Qwen2Tokenizer" ? "pad_token" : "bos_token");
  return class_name != kPlainClass && has_one ? "<|endoftext|>" : "";
}

/// Whether a byte-level pipeline is that of GPT-2's or Qwen2's class. Digits that are split apart,
/// as by SmolLM2, have no merges either way.
bool splits_as(std::string_view class_name, std::vector<Json> stages, const Json& normalizer) {
  std::erase_if(stages, [](const Json& stage) { return stage["type"].string() == "Digits"; });
  if (class_name == "GPT2Tokenizer")
    return !normalizer && stages.size() == 1 && stages[0]["use_regex"].boolean(true);
  return stages.size() == 2 && stages[0]["pattern"]["Regex"].string("") == kQwen2Words;
}

Json sequence_of(const char* list_key, const std::vector<JsonValue>& stages,
                 const std::string& place) {
  return Json::parse(json_text({{"type", "Sequence"}, {list_key, stages}}), place);
}

}  // namespace

ListedToken ListedToken::from(const Json& value, bool is_special) {
  if (value.is_string()) return {{value.string(), -1}, !is_special, is_special};
  is_special = value["special"].boolean(is_special);
  return {{value["content"].string(), -1, value["single_word"].boolean(false),
           value["lstrip"].boolean(false), value["rstrip"].boolean(false)},
          value["normalized"].boolean(!is_special),
          is_special};
}

std::string tokenizer_class(const Json& config, const TokenizerFiles& files) {
  const auto [usual, is_imposed] = files.usual_class;
  std::string named =
      class_named((config["tokenizer_class"] ? config : files.model)["tokenizer_class"]);
  if (!named.empty() && !is_imposed) return named;
  return std::string(usual.empty() ? kPlainClass : usual);
}

SideFiles::SideFiles(const TokenizerFiles& files, const Json& description)
    : normalizer(description["normalizer"]),
      pre_tokenizer(description["pre_tokenizer"]),
      decoder(description["decoder"]),
      files_(files),
      description_(description),
      config_(parsed(kSideConfig)),
      specials_(parsed("special_tokens_map.json")),
      class_(kPlainClass) {
  refuse_unsupported();
  apply_class();
}

Json SideFiles::parsed(const char* name) const {
  const auto found = files_.texts.find(name);
  if (found == files_.texts.end()) return {};
  return Json::parse(found->second, fmt::format("{} of {}", name, files_.place));
}

void SideFiles::refuse_unsupported() const {
  if (const Json others = config_["fast_tokenizer_files"])
    others.refuse_value("that is not supported; save the tokenizer again with transformers");
  // A tokenizer that was saved with this fix has the pattern that tells cases apart.
  if (config_["fix_mistral_regex"].boolean(false) && files_.usual_class.is_imposed &&
      files_.usual_class.name.empty() && pre_tokenizer.dump().find("{Lu}") == std::string::npos) {
    config_["fix_mistral_regex"].refuse_value(
        "that is not supported; save the tokenizer again with transformers");
  }
}

void SideFiles::apply_class() {
  const std::string name = tokenizer_class(config_, files_);
  const std::vector<Json> stages = stages_of(pre_tokenizer, "pretokenizers");
  const bool is_byte_level = !stages.empty() && stages.back()["type"].string() == "ByteLevel";
  const bool marks_spaces =
      !is_byte_level && (normalizer.dump() + pre_tokenizer.dump()).find("▁") != std::string::npos;
  if (is_byte_level && (name == "GPT2Tokenizer" || name == "Qwen2Tokenizer")) {
    // transformers would also impose the class's pattern, but the model has learned the file's.
    if (!splits_as(name, stages, normalizer)) {
      note_once(fmt::format("note: {} keeps its own way to split text; transformers takes a {}'s",
                            files_.place, name));
    }
    std::vector<JsonValue> changed;
    changed.reserve(stages.size());
    for (const Json& stage : stages) changed.emplace_back(nlohmann::json::parse(stage.dump()));
    changed.back()["add_prefix_space"] = config_["add_prefix_space"].boolean(false);
    pre_tokenizer = sequence_of("pretokenizers", changed, files_.place);
    class_ = name;
  } else if (marks_spaces && (name == "LlamaTokenizer" || name == "CodeLlamaTokenizer")) {
    const bool prepends = config_["add_prefix_space"].boolean(true);
    const bool is_legacy = name == "LlamaTokenizer" && config_["legacy"].boolean(false);
    const JsonValue marker = {{"type", "Metaspace"},
                              {"replacement", "▁"},
                              {"prepend_scheme", !prepends   ? "never"
                                                 : is_legacy ? "always"
                                                             : "first"},
                              {"split", false}};
    normalizer = {};
    pre_tokenizer = sequence_of("pretokenizers", {marker}, files_.place);
    decoder = sequence_of("decoders", {marker, JsonValue{{"type", "ByteFallback"}}}, files_.place);
    class_ = name;
  } else if (marks_spaces && name == "GemmaTokenizer") {
    const auto replace = [](const char* from, const char* to) {
      return JsonValue{{"type", "Replace"}, {"pattern", {{"String", from}}}, {"content", to}};
    };
    normalizer = sequence_of("normalizers", {replace(" ", "▁")}, files_.place);
    pre_tokenizer = {};  // The class splits at spaces, of which none are left.
    decoder = sequence_of("decoders", {replace("▁", " "), JsonValue{{"type", "ByteFallback"}}},
                          files_.place);
    class_ = name;
  } else if (name != kPlainClass) {
    note_once(fmt::format("note: {} is used as it is; transformers may remake it as a {}",
                          files_.place, excerpt(name)));
  }
}

Json SideFiles::setting(std::string_view key) const {
  const bool reads_map = !config_["added_tokens_decoder"];
  return (reads_map && specials_[key] ? specials_ : config_)[key];
}

std::vector<ListedToken> SideFiles::listed_tokens() const {
  std::map<int64_t, ListedToken> by_id;
  for (const auto& [id, token] : config_["added_tokens_decoder"].members()) {
    const std::string text = token["content"].string();
    const bool has_role = std::ranges::any_of(
        kRoles, [&](const char* role) { return config_[role] && name_of(role) == text; });
    ListedToken& listed = by_id[Json::parse(id, "an id in " + token.place()).integer(0, INT32_MAX)];
    listed = ListedToken::from(token, false);
    listed.is_special = listed.is_special || has_role;
    listed.is_normalized = token["normalized"].boolean(!listed.is_special);
  }
  if (!config_["added_tokens_decoder"]) {
    std::set<std::string, std::less<>> specials;
    for (const ListedToken& special : special_tokens()) specials.insert(special.token.text);
    const Json older = parsed("added_tokens.json");
    for (const auto& [text, id] : older.members()) {
      const bool is_special = specials.contains(text);
      by_id[id.integer(0, INT32_MAX)] = {{std::string(text)}, !is_special, is_special};
    }
    for (const Json& token : description_["added_tokens"].items())
      by_id.erase(token["id"].integer(0, INT32_MAX));
  }
  std::vector<ListedToken> tokens;
  tokens.reserve(by_id.size());
  for (const auto& [id, listed] : by_id)
    tokens.emplace_back(listed).token.id = static_cast<int32_t>(id);
  return tokens;
}

std::vector<ListedToken> SideFiles::special_tokens() const {
  std::vector<ListedToken> tokens;
  const auto add = [&](const Json& value) {
    if (value.is_string() || value.is_object()) tokens.push_back(ListedToken::from(value, true));
  };
  for (const char* role : kRoles) {
    add(setting(role));
    const std::string_view usual = config_.has(role) ? "" : default_token(class_, role);
    if (usual.empty() || setting(role)) continue;
    tokens.push_back({.token = {std::string(usual), -1},
                      .is_special = true,
                      .is_invented = !description_["model"]["vocab"].has(usual)});
  }
  for (const Json& file : {config_, specials_}) {
    for (const auto& [key, value] : file.members()) {
      if (key.ends_with("_token") && std::ranges::count(kRoles, key) == 0) add(setting(key));
    }
  }
  const Json extra = setting("extra_special_tokens");
  if (extra.is_object()) {
    for (const auto& [role, value] : extra.members()) add(value);
  }
  for (const Json& list : {extra.is_array() ? extra : Json(), setting("additional_special_tokens")})
    std::ranges::for_each(list.items(), add);
  return tokens;
}

std::string SideFiles::name_of(const std::string& role) const {
  const Json named = setting(role) ? setting(role) : specials_[role];
  return named ? (named.is_object() ? named["content"] : named).string() : "";
}

bool SideFiles::splits_special_tokens() const {
  return config_["split_special_tokens"].boolean(false);
}

ChatSettings SideFiles::chat_settings(const std::map<std::string, std::string>& names) const {
  ChatSettings chat;
  const Json listed = config_["chat_template"];
  if (files_.texts.contains("chat_template.jinja")) {
    chat.templates["default"] = files_.texts.at("chat_template.jinja");
  } else if (listed.is_array()) {
    for (const Json& named : listed.items())
      chat.templates[named["name"].string()] = named["template"].string();
  } else if (listed.is_object()) {
    for (const auto& [name, source] : listed.members())
      chat.templates[std::string(name)] = source.string();
  } else if (!listed.string("").empty()) {
    chat.templates["default"] = listed.string();
  }

  const auto add = [&](std::string_view role, const Json& token) {
    const Json text = token.is_object() ? token["content"] : token;
    if (text.is_string()) chat.tokens[std::string(role)] = text.string();
  };
  for (const char* role : kRoles) {
    std::string usual(default_token(class_, role));
    if (names.contains(role)) usual = names.at(role);
    if (!usual.empty() && !config_.has(role)) chat.tokens[role] = usual;
  }
  for (const Json& file : {config_, specials_}) {
    for (const auto& [key, value] : file.members()) {
      if (key.ends_with("_token")) add(key, setting(key));
    }
  }
  if (const Json extra = setting("extra_special_tokens"); extra.is_object()) {
    for (const auto& [role, token] : extra.members()) add(role, token);
  }
  return chat;
}

void SideFiles::note_ignored(bool adds_bos, bool adds_eos) const {
  for (const auto& [key, adds] :
       {std::pair{"add_bos_token", adds_bos}, std::pair{"add_eos_token", adds_eos}}) {
    if (config_[key].boolean(adds) == adds) continue;
    note_once(fmt::format("note: {} is ignored, as in transformers; the template in {} decides",
                          key, files_.place));
  }
  constexpr const char* kCleanUp =
      "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output";
  if (config_[kCleanUp].boolean(false)) note_once(fmt::format("note: {} is ignored", kCleanUp));
}

std::string SideFiles::portable_config(const std::map<std::string, std::string>& names,
                                       bool keeps_class) const {
  const auto own = files_.texts.find(kSideConfig);
  nlohmann::json changes = nlohmann::json::object();
  if (own == files_.texts.end()) changes["clean_up_tokenization_spaces"] = false;
  // Without a class, transformers would guess one from the model, and impose its pipeline.
  const std::vector<Json> stages = stages_of(description_["pre_tokenizer"], "pretokenizers");
  const bool is_guess_wrong =
      !keeps_class && class_ == "GPT2Tokenizer" && !config_["tokenizer_class"] &&
      (normalizer || stages.size() > 1) &&
      stages.back()["add_prefix_space"].boolean(true) == config_["add_prefix_space"].boolean(false);
  const std::string wanted = is_guess_wrong ? std::string(kPlainClass) : class_;
  if (class_named(config_["tokenizer_class"]) != wanted)
    changes["tokenizer_class"] = wanted + (wanted == kPlainClass ? "Fast" : "");
  for (const auto& [role, name] : names) {
    if (!setting(role) && !keeps_class) changes[role] = name;
  }
  if (own != files_.texts.end() && changes.empty()) return own->second;
  nlohmann::json config = nlohmann::json::parse(config_ ? config_.dump() : "{}");
  config.update(changes);
  return config.dump(2) + "\n";
}

}  // namespace backspool
