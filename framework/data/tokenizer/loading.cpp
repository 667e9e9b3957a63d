// Every way to get a Tokenizer comes down to a tokenizer.json.
#include "framework/data/text.h"
#include "framework/data/tokenizer/tokenizer.h"

namespace backspool {
namespace {

constexpr std::string_view kQwen2Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

JsonObject stage(std::string_view type) { return JsonObject().add("type", type); }

JsonObject byte_level(bool use_regex, bool add_prefix_space = false) {
  return stage("ByteLevel")
      .add("add_prefix_space", add_prefix_space)
      .add("trim_offsets", true)
      .add("use_regex", use_regex);
}

struct Description {
  std::string vocab;
  std::vector<std::string> merges;
  std::vector<JsonObject> added_tokens;
  std::string normalizer = "null", pre_tokenizer = "null";
  JsonObject decoder = byte_level(false);

  std::string text() const {
    return JsonObject()
        .add("version", "1.0")
        .add("added_tokens", added_tokens)
        .add_raw("normalizer", normalizer)
        .add_raw("pre_tokenizer", pre_tokenizer)
        .add_raw("post_processor", "null")
        .add("decoder", decoder)
        .add("model", stage("BPE").add_raw("vocab", vocab).add("merges", merges))
        .file();
  }
};

JsonObject added_token(int64_t id, const std::string& content, const Json& flags) {
  JsonObject token = JsonObject().add("id", id).add("content", content);
  for (const char* key : {"single_word", "lstrip", "rstrip", "normalized"})
    token.add(key, flags[key].boolean(false));
  return token.add("special", flags["special"].boolean(true));
}

/// The older form of GPT-2's and Qwen2's tokenizers.
std::string from_vocab_and_merges(const fs::path& folder) {
  const Json vocab = Json::read(folder / "vocab.json");
  const Json config = Json::read_if_present(folder / "tokenizer_config.json");
  Description description{
      .vocab = vocab.dump(),
      .pre_tokenizer = byte_level(true, config["add_prefix_space"].boolean(false)).text()};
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
    const JsonObject words = stage("Split")
                                 .add("pattern", JsonObject().add("Regex", kQwen2Words))
                                 .add("behavior", "Isolated")
                                 .add("invert", false);
    description.normalizer = stage("NFC").text();
    description.pre_tokenizer =
        stage("Sequence").add("pretokenizers", std::vector{words, byte_level(false)}).text();
  }
  return description.text();
}

/// Without a config, transformers would guess the class from the model, and with it the pipeline.
std::shared_ptr<const Tokenizer> make(Tokenizer::Files files, const std::string& place) {
  files.try_emplace("tokenizer_config.json", JsonObject()
                                                 .add("tokenizer_class", "PreTrainedTokenizerFast")
                                                 .add("clean_up_tokenization_spaces", false)
                                                 .file());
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
  JsonObject vocab;
  int32_t id = 0;
  for (const char32_t character : characters) vocab.add(to_utf8(character), id++);
  return make(
      {{"tokenizer.json", Description{.vocab = vocab.text(), .decoder = stage("Fuse")}.text()}},
      "char");
}

std::shared_ptr<const Tokenizer> Tokenizer::of_bytes() {
  JsonObject vocab;
  for (int byte = 0; byte < 256; ++byte) vocab.add(spell_byte(byte), byte);
  const Description description{.vocab = vocab.text(), .pre_tokenizer = byte_level(false).text()};
  return make({{"tokenizer.json", description.text()}}, "byte");
}

}  // namespace backspool
