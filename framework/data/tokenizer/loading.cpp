// Every way to get a Tokenizer comes down to a tokenizer.json.
#include "framework/data/json_writer.h"
#include "framework/data/text.h"
#include "framework/data/tokenizer/tokenizer.h"

namespace backspool {
namespace {

constexpr std::string_view kQwen2Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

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
  JsonValue decoder = byte_level(false);

  std::string text() const {
    return json_file({{"version", "1.0"},
                      {"added_tokens", added_tokens},
                      {"normalizer", normalizer},
                      {"pre_tokenizer", pre_tokenizer},
                      {"post_processor", nullptr},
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

/// The older form of GPT-2's and Qwen2's tokenizers.
std::string from_vocab_and_merges(const fs::path& folder) {
  const Json vocab = Json::read(folder / "vocab.json");
  const Json config = Json::read_if_present(folder / "tokenizer_config.json");
  Description description{
      .vocab = nlohmann::json::parse(vocab.dump()),
      .pre_tokenizer = byte_level(true, config["add_prefix_space"].boolean(false))};
  TextReader merges(folder / "merges.txt");
  while (const std::optional<std::string> line = merges.next_line()) {
    if (!line->empty() && !line->starts_with("#version")) description.merges.push_back(*line);
  }
  for (const auto& [id, token] : config["added_tokens_decoder"].members()) {
    description.added_tokens.push_back(
        added_token(Json::parse(id, "an added token's id").integer(0, INT32_MAX),
                    token["content"].string(), token));
  }
  if (const Json end = vocab["<|endoftext|>"]; end && description.added_tokens.empty()) {
    description.added_tokens.push_back(added_token(end.integer(0, INT32_MAX), "<|endoftext|>", {}));
  }
  if (config["tokenizer_class"].string("").starts_with("Qwen2")) {
    const JsonValue words = {{"type", "Split"},
                             {"pattern", {{"Regex", kQwen2Words}}},
                             {"behavior", "Isolated"},
                             {"invert", false}};
    description.normalizer = {{"type", "NFC"}};
    description.pre_tokenizer = {{"type", "Sequence"},
                                 {"pretokenizers", {words, byte_level(false)}}};
  }
  return description.text();
}

/// Without a config, transformers would guess the class from the model, and with it the pipeline.
std::shared_ptr<const Tokenizer> make(Tokenizer::Files files, const std::string& place) {
  files.try_emplace("tokenizer_config.json",
                    json_file({{"tokenizer_class", "PreTrainedTokenizerFast"},
                               {"clean_up_tokenization_spaces", false}}));
  const Json description = Json::parse(files.at("tokenizer.json"), place);
  if (!description.is_object() || !description["model"].is_object()) {
    refuse(
        "{} is not a tokenizer.json; for the older form, name a folder with vocab.json and "
        "merges.txt",
        place);
  }
  return std::make_shared<Tokenizer>(std::move(files), description, place);
}

}  // namespace

std::shared_ptr<const Tokenizer> Tokenizer::load(const fs::path& path) {
  const bool is_folder = fs::is_directory(status_of(path));
  const fs::path folder = is_folder ? path : path.parent_path();
  const fs::path main = is_folder ? path / "tokenizer.json" : path;
  if (!is_folder && path.extension() == ".model") {
    refuse("{} is a SentencePiece or tiktoken file; use the model's tokenizer.json", path.string());
  }
  Files files;
  if (main.filename() == "tokenizer.json" || main.filename() == "vocab.json") {
    for (const std::string name : kFiles) {
      const bool is_extra =
          name != "tokenizer.json" && name != "vocab.json" && name != "merges.txt";
      if (is_extra && is_present(folder / name)) files[name] = read_json_text(folder / name);
    }
  }
  if (main.filename() != "vocab.json" && (!is_folder || is_present(main))) {
    files["tokenizer.json"] = read_json_text(main);
  } else if (is_present(folder / "vocab.json")) {
    files["tokenizer.json"] = from_vocab_and_merges(folder);
  } else {
    return nullptr;
  }
  return make(std::move(files), main.string());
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
