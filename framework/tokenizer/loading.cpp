// Every way to get a Tokenizer comes down to a tokenizer.json.
#include "framework/io/json_writer.h"
#include "framework/io/model_files.h"
#include "framework/io/text.h"
#include "framework/tokenizer/tokenizer.h"

namespace backspool {
namespace {

JsonValue byte_level(bool use_regex, bool add_prefix_space = false) {
  return {{"type", "ByteLevel"},
          {"add_prefix_space", add_prefix_space},
          {"trim_offsets", true},
          {"use_regex", use_regex}};
}

struct Description {
  JsonValue vocab;
  std::vector<std::string> merges;
  std::vector<JsonValue> added_tokens;
  JsonValue normalizer, pre_tokenizer;
  JsonValue post_processor, decoder = byte_level(false);

  std::string text() const {
    return json_file({{"version", "1.0"},
                      {"added_tokens", added_tokens},
                      {"normalizer", normalizer},
                      {"pre_tokenizer", pre_tokenizer},
                      {"post_processor", post_processor},
                      {"decoder", decoder},
                      {"model", {{"type", "BPE"}, {"vocab", vocab}, {"merges", merges}}}});
  }
};

JsonValue added_token(int64_t id, const std::string& content, const Json& flags) {
  JsonValue token = {{"id", id}, {"content", content}};
  for (const char* key : {"single_word", "lstrip", "rstrip", "normalized"})
    token[key] = flags[key].boolean(false);
  token["special"] = flags["special"].boolean(true);
  return token;
}

/// The template that `add_bos_token` and `add_eos_token` ask for; null if they do not.
JsonValue template_for(const Json& config, const Json& specials, const Description& description) {
  JsonValue single = JsonValue::array(), tokens;
  const auto add = [&](const std::string& role) {
    const Json named = specials[role] ? specials[role] : config[role];
    if (!config["add_" + role].boolean(false) || (config.has(role) && !named)) return;
    const std::string text = named ? ListedToken::from(named, true).token.text : "<|endoftext|>";
    JsonValue id = description.vocab.value(text, JsonValue());
    for (const JsonValue& added : description.added_tokens) {
      if (added["content"] == text) id = added["id"];
    }
    if (id.is_null()) named.refuse_value("it must be a token of the vocabulary");
    single.push_back({{"SpecialToken", {{"id", text}, {"type_id", 0}}}});
    tokens[text] = {{"id", text}, {"ids", {id}}, {"tokens", {text}}};
  };
  add("bos_token");
  single.push_back({{"Sequence", {{"id", "A"}, {"type_id", 0}}}});
  add("eos_token");
  if (tokens.is_null()) return {};
  JsonValue pair = single;
  pair.push_back({{"Sequence", {{"id", "B"}, {"type_id", 1}}}});
  return {{"type", "TemplateProcessing"},
          {"single", single},
          {"pair", pair},
          {"special_tokens", tokens}};
}

/// The older form of GPT-2's and Qwen2's tokenizers.
std::string from_vocab_and_merges(const fs::path& folder, const TokenizerFiles& files) {
  const Json vocab = Json::read(folder / "vocab.json");
  const Json config = Json::read_if_present(folder / "tokenizer_config.json");
  Description description{
      .vocab = nlohmann::json::parse(vocab.dump()),
      .pre_tokenizer = byte_level(true, config["add_prefix_space"].boolean(false))};
  TextReader merges(folder / "merges.txt");
  while (const std::optional<std::string> line = merges.next_line()) {
    if (!line->empty() && !line->starts_with("#version")) description.merges.push_back(*line);
  }
  std::map<int64_t, Json> listed;
  for (const auto& [id, token] : config["added_tokens_decoder"].members())
    listed[Json::parse(id, "an added token's id").integer(0, INT32_MAX)] = token;
  int64_t next = std::ssize(description.vocab);
  for (const auto& [id, token] : listed) {
    const std::string text = token["content"].string();
    const int64_t own = vocab[text].integer(0, INT32_MAX, next);
    // One that is listed under another id is left to the side files, which say so.
    if (own != id) break;
    description.added_tokens.push_back(added_token(id, text, token));
    if (own == next) ++next;
  }
  if (const Json end = vocab["<|endoftext|>"]; end && description.added_tokens.empty()) {
    description.added_tokens.push_back(added_token(end.integer(0, INT32_MAX), "<|endoftext|>", {}));
  }
  if (tokenizer_class(config, files) == "Qwen2Tokenizer") {
    const JsonValue words = {{"type", "Split"},
                             {"pattern", {{"Regex", kQwen2Words}}},
                             {"behavior", "Isolated"},
                             {"invert", false}};
    description.normalizer = {{"type", "NFC"}};
    description.pre_tokenizer = {{"type", "Sequence"},
                                 {"pretokenizers", {words, byte_level(false)}}};
  }
  const Json specials = config["added_tokens_decoder"]
                            ? Json()
                            : Json::read_if_present(folder / "special_tokens_map.json");
  description.post_processor = template_for(config, specials, description);
  return description.text();
}

std::shared_ptr<const Tokenizer> make(Tokenizer::Files files, const std::string& place) {
  return Tokenizer::from({std::move(files), place});
}

/// A file of another name has the side files of its folder, unless they are another tokenizer's.
bool owns_folder(const fs::path& file, const fs::path& folder) {
  if (is_present(folder / "tokenizer.json"))
    return read_json_text(folder / "tokenizer.json") == read_json_text(file);
  return !is_present(folder / "vocab.json") && !is_present(folder / "tokenizer.model");
}

/// Moves chat templates from their rarer places into tokenizer_config.json, where transformers also
/// reads them, and with which they are saved.
void gather_templates(const fs::path& folder, TokenizerFiles& files) {
  std::map<std::string, std::string> named;
  std::error_code missing;
  for (const fs::path& file : fs::directory_iterator(folder / kNamedTemplates, missing)) {
    if (file.extension() == ".jinja") named[file.stem()] = read_json_text(file);
  }
  const bool has_file = files.texts.contains("chat_template.jinja");
  if (named.empty() && (has_file || !is_present(folder / kProcessorTemplate))) return;
  const Json own = Json::read_if_present(folder / "tokenizer_config.json");
  if (named.empty() && own["chat_template"]) return;
  if (named.empty())
    named["default"] = Json::read(folder / kProcessorTemplate)["chat_template"].string();
  if (has_file) named.emplace("default", files.texts.extract("chat_template.jinja").mapped());
  JsonValue list = JsonValue::array();
  for (const auto& [name, source] : named) list.push_back({{"name", name}, {"template", source}});
  nlohmann::json config = nlohmann::json::parse(own.members().empty() ? "{}" : own.dump());
  config["chat_template"] = nlohmann::json::parse(json_text(list));
  files.texts["tokenizer_config.json"] = config.dump(2) + "\n";
}

}  // namespace

TokenizerFiles TokenizerFiles::read(const fs::path& path,
                                    TokenizerClass (*class_of)(const Json& config)) {
  const bool is_folder = fs::is_directory(status_of(path));
  const fs::path folder = is_folder ? path : path.parent_path();
  const fs::path main = is_folder ? path / "tokenizer.json" : path;
  if (!is_folder && path.extension() == ".model") {
    refuse("{} is a SentencePiece or tiktoken file; use the model's tokenizer.json", path.string());
  }
  const bool is_older_form = main.filename() == "vocab.json" || (is_folder && !is_present(main));
  if (is_older_form && !is_present(folder / "vocab.json")) return {};
  TokenizerFiles files{.place = main.string()};
  const bool has_usual_name = is_older_form || main.filename() == "tokenizer.json";
  if (has_usual_name) files.model = Json::read_if_present(folder / "config.json");
  if (class_of != nullptr) files.usual_class = class_of(files.model);
  files.texts["tokenizer.json"] =
      is_older_form ? from_vocab_and_merges(folder, files) : read_json_text(main);
  if (!has_usual_name && !owns_folder(main, folder)) return files;
  for (const std::string name : kTokenizerFiles) {
    const bool is_side = name != "tokenizer.json" && name != "vocab.json" && name != "merges.txt";
    if (is_side && is_present(folder / name)) files.texts[name] = read_json_text(folder / name);
  }
  gather_templates(folder, files);
  return files;
}

std::shared_ptr<const Tokenizer> Tokenizer::from(const TokenizerFiles& files) {
  if (files.texts.empty()) return nullptr;
  const Json description = Json::parse(files.texts.at("tokenizer.json"), files.place);
  if (!description.is_object() || !description["model"].is_object()) {
    refuse(
        "{} is not a tokenizer.json; for the older form, name a folder with vocab.json and "
        "merges.txt",
        files.place);
  }
  return std::make_shared<Tokenizer>(files, description, SideFiles(files, description));
}

std::shared_ptr<const Tokenizer> Tokenizer::load(const fs::path& path) {
  return from(TokenizerFiles::read(path));
}

std::shared_ptr<const Tokenizer> Tokenizer::of_characters(const std::set<char32_t>& characters) {
  if (characters.empty()) refuse("the dataset has no text");
  std::map<std::string, int32_t> vocab;
  int32_t id = 0;
  for (const char32_t character : characters) vocab[to_utf8(character)] = id++;
  const Description description{.vocab = vocab, .decoder = {{"type", "Fuse"}}};
  return make({{"tokenizer.json", description.text()}}, "char");
}

std::shared_ptr<const Tokenizer> Tokenizer::of_bytes() {
  JsonValue vocab;
  for (int byte = 0; byte < 256; ++byte) vocab[spell_byte(byte)] = byte;
  const Description description{.vocab = vocab, .pre_tokenizer = byte_level(false)};
  return make({{"tokenizer.json", description.text()}}, "byte");
}

std::shared_ptr<const Tokenizer> Tokenizer::of_merges(
    std::span<const std::string> tokens, std::span<const std::pair<int32_t, int32_t>> merges,
    const std::string& eos) {
  std::vector<std::string> spelled(tokens.size());
  std::map<std::string, size_t> vocab = {{eos, tokens.size()}};
  for (size_t id = 0; id < tokens.size(); ++id) {
    for (const char byte : tokens[id]) spelled[id] += spell_byte(byte);
    vocab[spelled[id]] = id;
  }
  Description description{.vocab = vocab,
                          .added_tokens = {backspool::added_token(std::ssize(tokens), eos, {})},
                          .pre_tokenizer = byte_level(true)};
  for (const auto& [left, right] : merges)
    description.merges.push_back(spelled[left] + " " + spelled[right]);
  const std::string config = json_file({{"tokenizer_class", "PreTrainedTokenizerFast"},
                                        {"clean_up_tokenization_spaces", false},
                                        {"eos_token", eos}});
  return make({{"tokenizer.json", description.text()}, {"tokenizer_config.json", config}}, "bpe");
}

}  // namespace backspool
