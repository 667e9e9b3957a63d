#include "runs/inference/sampling.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <random>
#include <set>

#include "framework/core/reporting.h"
#include "framework/data/chat/chat_template.h"
#include "models/hugging_face.h"

namespace backspool {
namespace {

std::vector<int32_t> default_prompt(const ModelSource& source) {
  const Tokenizer* tokenizer = source.tokenizer.get();
  if (tokenizer != nullptr && tokenizer->bos() >= 0) return {tokenizer->bos()};
  const int64_t bos =
      source.generation["bos_token_id"].integer(-1, INT32_MAX, source.spec.bos_token);
  if (bos >= 0 && bos < source.spec.vocab_size) return {static_cast<int32_t>(bos)};
  try {
    return tokenizer != nullptr ? tokenizer->encode("\n") : std::vector<int32_t>{0};
  } catch (const UnknownCharacter&) {  // The training text was one line.
    return {0};
  }
}

[[noreturn]] void refuse_character(std::string_view text, const UnknownCharacter& error) {
  if (text.find(error.character) == std::string_view::npos)
    refuse("in the chat template or the system turn: {}", error.what());
  const std::string_view before = text.substr(0, text.find(error.character));
  refuse("at character {} of the prompt: {}; leave it out",
         1 + std::ranges::count_if(before, [](char c) { return (c & 0xc0) != 0x80; }),
         error.what());
}

/// Whether `ids` begin with what the tokenizer puts before a text, and then have it again.
bool has_typed_bos(const Tokenizer& tokenizer, std::span<const int32_t> ids) {
  const std::vector<int32_t>& prefix = tokenizer.prefix();
  return !prefix.empty() && ids.size() >= 2 * prefix.size() &&
         std::ranges::equal(ids.subspan(prefix.size(), prefix.size()), prefix);
}

/// How many of the prompt's first tokens are BOS, or all that the tokenizer puts before a text.
int64_t opening_length(const Tokenizer* tokenizer, std::span<const int32_t> prompt) {
  if (tokenizer == nullptr || prompt.empty()) return 0;
  const std::vector<int32_t>& prefix = tokenizer->prefix();
  if (!prefix.empty()) return std::ranges::mismatch(prefix, prompt).in1 - prefix.begin();
  return prompt[0] == tokenizer->bos() && prompt[0] != tokenizer->eos() ? 1 : 0;
}

/// Those that the model's makers ban, and the ids that have no text and end nothing.
std::vector<int32_t> banned_tokens(const ModelSource& source, std::span<const int32_t> stops) {
  const std::vector<int32_t> listed = source.generation.banned_tokens();
  const std::set<int32_t> suppressed(listed.begin(), listed.end()),
      ends(stops.begin(), stops.end());
  std::vector<int32_t> banned;
  for (int32_t id = 0; id < source.spec.vocab_size; ++id) {
    const bool lacks_text = source.tokenizer && source.tokenizer->bytes_of(id).empty();
    if (suppressed.contains(id) || (lacks_text && !ends.contains(id))) banned.push_back(id);
  }
  if (std::ssize(banned) == source.spec.vocab_size)
    refuse("{} has no token left to draw; shorten its suppress_tokens", source.name);
  return banned;
}

void read_prompt(const SampleOptions& options, const ModelSource& source,
                 GenerationRequest& request) {
  if (!options.prompt.empty() && !options.file.empty())
    refuse("give a prompt with -p or with -f, not both");
  const std::string text = options.file.empty() ? options.prompt : read_prompt_file(options.file);
  if (options.is_chat() && (text.empty() || options.pre_tokenized || !source.tokenizer)) {
    refuse(
        "--instruct, --system and --chat-template need a prompt in text, and a model with a "
        "tokenizer");
  }
  if (valid_length(text) < text.size())
    refuse("the prompt is not UTF-8 at byte {}", valid_length(text) + 1);
  try {
    if (text.empty()) {
      request.prompt = options.prompt_ids.empty() ? default_prompt(source) : options.prompt_ids;
    } else if (options.pre_tokenized || !source.tokenizer) {
      if (!options.pre_tokenized) refuse_unread_tokenizer(source.folder);
      request.prompt = parse_ids(text);
    } else if (options.is_chat()) {
      const ChatTemplate format(with_chat_template(source.tokenizer, options.chat_template));
      Chat chat;
      if (!options.system.empty()) chat.add("system", options.system);
      chat.add("user", text);
      request.prompt = format.encode(chat);
      request.stop_tokens.push_back(format.end_of_turn());
    } else {
      request.prompt = source.tokenizer->encode(text, true);
      if (has_typed_bos(*source.tokenizer, request.prompt)) {
        request.prompt.erase(request.prompt.begin(),
                             request.prompt.begin() + std::ssize(source.tokenizer->prefix()));
        note_once("note: the prompt begins with BOS, so no other is added");
      }
    }
  } catch (const UnknownCharacter& error) {
    refuse_character(text, error);
  }
}

/// Turns a sample into text a token at a time, in whole characters.
class Detokenizer {
 public:
  explicit Detokenizer(const Tokenizer* tokenizer) : tokenizer_(tokenizer) {}

  std::string add(int32_t token) {
    if (tokenizer_ == nullptr) return fmt::format(" {}", token);
    held_ += tokenizer_->bytes_of(token);
    const size_t whole = held_.size() - unfinished_length(held_);
    std::string text = repaired(held_.substr(0, whole));
    held_.erase(0, whole);
    return text;
  }
  /// What is left of an unfinished character.
  std::string finish() const { return repaired(held_); }

 private:
  const Tokenizer* tokenizer_;
  std::string held_;
};

}  // namespace

void SampleOptions::add_options(Options& options) {
  options.add("prompt", &prompt, "the text to continue [BOS, or a newline]")
      .alias("p")
      .alias("start");
  options.add("file", &file, "a file that holds the prompt; - is standard input").alias("f");
  options.add("max_new_tokens", &max_new_tokens, "tokens to generate [the model's, or 256]")
      .alias("k")
      .at_least(0);
  options.add("temperature", &temperature, "0 is greedy [the model's, or 0.8]")
      .alias("temp")
      .between(0, 1e6);
  options.add("top_k", &top_k, "keep this many tokens; 0 is off [the model's, or 200]").at_least(0);
  options.add("top_p", &top_p, "keep this share of the probability [the model's, or 1]")
      .between(0, 1)
      .above(0);
  options
      .add("presence_penalty", &presence_penalty, "taken off the logit of each token already drawn")
      .between(-1e6, 1e6);
  options.add("seed", &seed, "of the draws [random]");
  options.add("num_samples", &num_samples, "samples, decoded as one batch").between(1, 4096);
  options.add("instruct", &instruct, "the prompt is a user's message, for the chat template");
  options.add("system", &system, "a system turn before that message; implies --instruct");
  options.add("chat_template", &chat_template, "a Jinja file [the model's]; implies --instruct");
  options.add("ignore_eos", &ignore_eos, "go on past the end-of-text token");
  options.add("pre_tokenized", &pre_tokenized, "the prompt is ids separated by spaces");
}

GenerationRequest SampleOptions::request_for(const ModelSource& source) const {
  const GenerationConfig& defaults = source.generation;
  const double own_temperature =
      defaults["do_sample"].boolean(true) ? defaults["temperature"].number(0.8) : 0;
  if (own_temperature < 0) defaults["temperature"].refuse_value("it must be at least 0");
  if (defaults["top_p"].number(1) <= 0) defaults["top_p"].refuse_value("it must be more than 0");
  defaults.note_unapplied(max_new_tokens.has_value());
  GenerationRequest request{
      .max_new_tokens =
          max_new_tokens.value_or(defaults["max_new_tokens"].integer(0, INT32_MAX, 256)),
      .samples = num_samples,
      .sampling = {static_cast<float>(presence_penalty),
                   static_cast<float>(temperature.value_or(own_temperature)),
                   top_k.value_or(defaults["top_k"].integer(0, INT32_MAX, 200)),
                   static_cast<float>(top_p.value_or(defaults["top_p"].number(1))),
                   static_cast<uint64_t>(seed ? *seed
                                              : Group::world().from_first(std::random_device()()))},
      .stop_tokens = defaults["eos_token_id"] ? token_ids_in(defaults["eos_token_id"])
                                              : source.spec.eos_tokens};
  if (request.stop_tokens.empty() && source.tokenizer)
    request.stop_tokens = {source.tokenizer->eos()};
  read_prompt(*this, source, request);
  request.kept_tokens = opening_length(source.tokenizer.get(), request.prompt);
  if (ignore_eos) request.stop_tokens.clear();
  request.banned_tokens = banned_tokens(source, request.stop_tokens);
  request.check(source.spec.vocab_size, source.spec.context);
  return request;
}

std::string read_prompt_file(const std::string& name, TextRules rules) {
  const Group world = Group::world();
  std::string text;
  if (world.is_first()) text = read_text(name == "-" ? "/dev/stdin" : expand_home(name), rules);
  if (world.size() == 1) return text;
  std::vector<double> bytes(text.begin(), text.end());
  bytes.resize(world.from_first(text.size()));
  world.sum_on_host(bytes);
  return {bytes.begin(), bytes.end()};
}

std::vector<int32_t> encode_prompt(const Tokenizer& tokenizer, std::string_view text,
                                   bool add_special) try {
  std::vector<int32_t> ids = tokenizer.encode(text, add_special);
  if (add_special && has_typed_bos(tokenizer, ids))
    note_once("note: the text begins with BOS, and the tokenizer adds another; see --no-special");
  return ids;
} catch (const UnknownCharacter& error) {
  refuse_character(text, error);
}

std::string decode_ids(const Tokenizer& tokenizer, std::span<const int32_t> ids) {
  for (const int32_t id : ids) {
    if (id < 0 || id >= tokenizer.size())
      refuse("token id {} is past the vocabulary of {}", id, tokenizer.size());
  }
  return tokenizer.decode(ids);
}

std::vector<int32_t> parse_ids(std::string_view text) {
  constexpr std::string_view kGaps = " \t\r\n,";
  std::vector<int32_t> ids;
  for (size_t at = 0; (at = text.find_first_not_of(kGaps, at)) != std::string_view::npos;) {
    const std::string_view word = text.substr(at, text.find_first_of(kGaps, at) - at);
    const auto [end, error] = std::from_chars(word.begin(), word.end(), ids.emplace_back());
    if (error != std::errc() || end != word.end() || ids.back() < 0) {
      refuse(
          "{} is not a token id; without a tokenizer, or when asked to, give ids separated by "
          "spaces",
          excerpt(word));
    }
    at += word.size();
  }
  return ids;
}

std::string prompt_text(const Tokenizer* tokenizer, std::span<const int32_t> ids) {
  if (tokenizer == nullptr) return fmt::to_string(fmt::join(ids, " "));
  return repaired(tokenizer->decode(ids.subspan(ids[0] == tokenizer->bos() ? 1 : 0)));
}

Completions generate(const LoadedModel& model, const GenerationRequest& request) {
  const ComputeScope compute(model.runtime);
  Completions result{.prompt_ids = request.prompt,
                     .seed = request.sampling.seed,
                     .samples = std::vector<Completion>(request.samples)};
  std::vector texts(request.samples, Detokenizer(model.source.tokenizer.get()));
  const auto extend = [&](int64_t sample, const std::string& text) {
    result.samples[sample].text += text;
    if (!text.empty()) observer().on_text(sample, text);
  };
  const bool can_stop = Group::world().size() == 1;  // Ranks would not all stop at the same token.
  Generation drawn = Generator(*model.network, request).run([&](int64_t sample, int32_t token) {
    if (std::ranges::count(request.stop_tokens, token) == 0)
      extend(sample, texts[sample].add(token));
    return !can_stop || !stop_requested();
  });
  for (int64_t sample = 0; sample < request.samples; ++sample) {
    extend(sample, texts[sample].finish());
    result.samples[sample].ids = std::move(drawn.samples[sample].ids);
    result.samples[sample].logprobs = std::move(drawn.samples[sample].logprobs);
  }
  result.prefill_seconds = drawn.prefill_seconds;
  result.decode_seconds = drawn.decode_seconds;
  result.decoded_tokens = drawn.decoded_tokens;
  return result;
}

}  // namespace backspool
