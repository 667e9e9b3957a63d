#include "runs/exporting/gguf/pipeline.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "framework/core/reporting.h"
#include "framework/io/text.h"

namespace backspool::gguf {
namespace {

constexpr std::string_view kMarker = "\u2581";

/// One of llama.cpp's ways to split text, as the patterns that a tokenizer.json has for it.
struct KnownSplitter {
  const char* name;
  bool ignores_merges;
  std::vector<std::string> patterns;
  const char* flaw = nullptr;  ///< Where its own pattern is not quite the same.
};

std::vector<KnownSplitter> known_splitters() {
  const std::string gpt2(kGpt2Words), digit = R"(\p{N})", digits = R"(\p{N}{1,3})";
  const std::string endings = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", lead = R"([^\r\n\p{L}\p{N}]?)";
  const std::string upper = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])";
  const std::string lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
  const std::string spaces = R"(\s*[\r\n]+|\s+(?!\S)|\s+)";
  const std::string signs = R"( ?[^\s\p{L}\p{N}]+[\r\n]*)";
  const auto any_of = [](std::initializer_list<std::string> choices) {
    return fmt::format("{}", fmt::join(choices, "|"));
  };
  const auto by_case = [&](const std::string& ending, const std::string& numbers) {
    return any_of({lead + upper + "*" + lower + "+" + ending,
                   lead + upper + "+" + lower + "*" + ending, numbers,
                   R"( ?[^\s\p{L}\p{N}]+[\r\n/]*)", spaces});
  };
  const std::string words = any_of({endings, lead + R"(\p{L}+)"});
  const std::string llama3 = any_of({words, digits, signs, spaces});
  const char* cased = "cased letters and combining marks beyond ASCII";
  return {
      {"gpt-2", false, {gpt2}},
      {"smollm", false, {digit, gpt2}},
      {"llama-bpe", true, {llama3}},
      {"dbrx", false, {llama3}},
      {"qwen2", false, {std::string(kQwen2Words)}},
      {"qwen35",
       false,
       {any_of({endings, lead + R"([\p{L}\p{M}]+)", digit, R"( ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*)",
                spaces})}},
      {"seed-coder", false, {any_of({words, R"(\p{N}{1})", R"( ?[^\s\p{L}\p{N}\r\n]+)", spaces})}},
      {"tekken", true, {by_case("", digit)}, cased},
      {"gpt-4o", false, {by_case(endings + "?", digits)}, cased},
      {"deepseek-coder",
       false,
       {R"([\r\n])", R"(\s?\p{L}+)", R"(\s?\p{P}+)", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
        digit},
       "white space beyond ASCII"},
      {"deepseek-v3",
       false,
       {digits, "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        any_of({R"([!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+)",
                R"([^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+)", R"( ?[\p{P}\p{S}]+[\r\n]*)", spaces})},
       "~, in older builds"}};
}

/// The patterns at whose matches a byte-level pre-tokenizer cuts, in order.
std::vector<std::string> patterns_of(const std::vector<Json>& stages) {
  std::vector<std::string> patterns;
  for (const Json& stage : stages) {
    const std::string type = stage["type"].string();
    if (type == "ByteLevel") {
      if (stage["add_prefix_space"].boolean(true))
        stage["add_prefix_space"].refuse_value(kNotInGguf);
      if (stage["use_regex"].boolean(true)) patterns.emplace_back(kGpt2Words);
    } else if (type == "Digits") {
      patterns.emplace_back(stage["individual_digits"].boolean(false) ? R"(\p{N})" : R"(\p{N}+)");
    } else if (type == "Split" && stage["pattern"]["Regex"]) {
      // Each known pattern that stands alone matches all of a text, so keeping only its matches is
      // the same as cutting at them.
      const bool keeps_matches = stage["behavior"].string() == "Removed" &&
                                 stage["invert"].boolean(false) && stages.size() == 2 &&
                                 !stages[1]["use_regex"].boolean(true);
      if (stage["behavior"].string() != "Isolated" && !keeps_matches)
        stage["behavior"].refuse_value(kNotInGguf);
      patterns.push_back(
          replaced(replaced(stage["pattern"]["Regex"].string(), "\r", R"(\r)"), "\n", R"(\n)"));
    } else {
      stage.refuse_value(kNotInGguf);
    }
  }
  return patterns;
}

std::string splitter_for(const std::vector<Json>& stages, const Json& model,
                         const std::string& place) {
  const std::vector<std::string> patterns = patterns_of(stages);
  const bool ignores_merges = model["ignore_merges"].boolean(false);
  // Without merges, it does not matter where words end.
  if (model["merges"].items().empty() && !ignores_merges) return "gpt-2";
  bool is_known = false;
  for (const KnownSplitter& known : known_splitters()) {
    if (known.patterns != patterns) continue;
    is_known = true;
    if (known.ignores_merges != ignores_merges) continue;
    if (known.flaw != nullptr)
      note("note: llama.cpp's {} may split text otherwise at {}", known.name, known.flaw);
    return known.name;
  }
  if (is_known)
    model["ignore_merges"].refuse_value(fmt::format("with this pattern, {}", kNotInGguf));
  refuse("{}: the pre_tokenizer splits text by {}; {}", place,
         patterns.empty() ? "no pattern" : excerpt(fmt::format("{}", fmt::join(patterns, " and "))),
         kNotInGguf);
}

bool marks_spaces(const Json& stage) {
  return stage["type"].string() == "Replace" && stage["pattern"]["String"].string("") == " " &&
         stage["content"].string() == kMarker;
}

/// Spaces are marked either by the normaliser, as in older files, or by a Metaspace.
Pipeline::Prefix prefix_for(const std::vector<Json>& normalizers, const std::vector<Json>& stages,
                            const Json& model) {
  using Prefix = Pipeline::Prefix;
  Prefix prefix = Prefix::never;
  bool is_marked = false;
  for (const Json& stage : normalizers) {
    const bool prepends = stage["prepend"].string("") == kMarker && prefix == Prefix::never;
    if (!prepends && !marks_spaces(stage)) stage.refuse_value(kNotInGguf);
    if (prepends) prefix = Prefix::everywhere;
    is_marked = is_marked || !prepends;
  }
  for (const Json& stage : stages) {
    if (stage["replacement"].string("") != kMarker || !normalizers.empty() || is_marked)
      stage.refuse_value(kNotInGguf);
    is_marked = true;
    const std::string scheme = stage["prepend_scheme"].string(
        stage["add_prefix_space"].boolean(true) ? "always" : "never");
    prefix = scheme == "always"  ? Prefix::unless_there
             : scheme == "first" ? Prefix::at_start
                                 : Prefix::never;
    const auto spans_words = [](const auto& token) {
      return token.first.find(kMarker, 1) != std::string::npos;
    };
    if (stage["split"].boolean(true) && std::ranges::any_of(model["vocab"].members(), spans_words))
      stage["split"].refuse_value(fmt::format("with tokens that span words, {}", kNotInGguf));
  }
  if (!is_marked) {
    refuse("{} has merges, but neither a ByteLevel stage nor a mark for spaces; {}", model.place(),
           kNotInGguf);
  }
  if (!model["byte_fallback"].boolean(false)) model["byte_fallback"].refuse_value(kNotInGguf);
  if (model["ignore_merges"].boolean(false)) model["ignore_merges"].refuse_value(kNotInGguf);
  return prefix;
}

}  // namespace

Pipeline::Pipeline(const Tokenizer& tokenizer, const std::string& place) {
  const TokenizerFiles files{.texts = tokenizer.files(), .place = place};
  const Json description = Json::parse(files.texts.at("tokenizer.json"), place);
  const SideFiles sides(files, description);
  if (sides.splits_special_tokens()) refuse("{} has split_special_tokens; {}", place, kNotInGguf);
  model = description["model"];
  std::vector<Json> normalizers = stages_of(sides.normalizer, "normalizers");
  const std::vector<Json> stages = stages_of(sides.pre_tokenizer, "pretokenizers");
  if (std::erase_if(normalizers, [](const Json& s) { return s["type"].string() == "NFC"; }) > 0)
    note("note: llama.cpp does not compose accents as this tokenizer does, so give it text in NFC");

  if (!stages.empty() && stages.back()["type"].string() == "ByteLevel") {
    if (!normalizers.empty()) normalizers[0].refuse_value(kNotInGguf);
    splitter = splitter_for(stages, model, place);
  } else if (tokenizer.is_of_characters() && normalizers.empty() && stages.empty() &&
             !model["byte_fallback"].boolean(false) && !model["ignore_merges"].boolean(false)) {
    kind = Kind::characters;
    splitter = "gpt-2";
  } else {
    kind = Kind::sentencepiece;
    splitter = "default";
    prefix = prefix_for(normalizers, stages, model);
  }
}

}  // namespace backspool::gguf
