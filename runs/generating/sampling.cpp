#include "runs/generating/sampling.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <random>

#include "framework/core/reporting.h"
#include "framework/grammar/compiler.h"
#include "models/hugging_face.h"
#include "runs/loading/named_template.h"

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
std::vector<int32_t> banned_tokens(const ModelSource& source, std::vector<int32_t> textless,
                                   std::span<const int32_t> stops) {
  std::vector<int32_t> banned = std::move(textless);
  for (const int32_t id : stops) std::erase(banned, id);
  for (const int32_t id : source.generation.banned_tokens(stops)) {
    if (id >= 0 && id < source.spec.vocab_size) banned.push_back(id);
  }
  std::ranges::sort(banned);
  banned.erase(std::unique(banned.begin(), banned.end()), banned.end());
  if (std::ssize(banned) == source.spec.vocab_size)
    refuse("{} has no token left to draw; shorten its suppress_tokens", source.name);
  return banned;
}

Sampling sampling_of(const SampleOptions& options, const GenerationConfig& own) {
  const auto number = [&](std::optional<double> given, const char* key, double usual,
                          bool may_be_0) {
    if (given) return static_cast<float>(*given);
    const double value = own[key].number(usual);
    if (value < 0 || (value == 0 && !may_be_0))
      own[key].refuse_value(may_be_0 ? "it must be at least 0" : "it must be more than 0");
    return static_cast<float>(value);
  };
  const float top_p = number(options.top_p, "top_p", 1, true);
  const bool is_greedy = top_p == 0 || (!options.temperature && !own["do_sample"].boolean(true));
  return {.presence_penalty = static_cast<float>(options.presence_penalty),
          .temperature = is_greedy ? 0
                                   : number(options.temperature, "temperature",
                                            options.defaults.temperature, true),
          .top_k = options.top_k ? *options.top_k : own.top_k(options.defaults.top_k),
          .top_p = top_p > 0 ? top_p : 1,
          .seed = static_cast<uint64_t>(options.seed ? *options.seed : random_seed()),
          .min_p = std::min(number(options.min_p, "min_p", 0, true), 1.0F),
          .repetition_penalty = number(options.repetition_penalty, "repetition_penalty", 1, false),
          .frequency_penalty = static_cast<float>(options.frequency_penalty)};
}

}  // namespace

void SampleOptions::add_options(Options& options) {
  options.add("prompt", &prompt, "the text to continue [BOS, or a newline]")
      .alias("p")
      .alias("start");
  options.add("file", &file, "a file that holds the prompt; - is standard input").alias("f");
  add_request_options(options);
}

void SampleOptions::add_request_options(Options& options) {
  options.add("instruct", &instruct,
              "the prompt is a user's message; a system turn or a chat template implies it");
  options.add("pre_tokenized", &pre_tokenized, "the prompt is ids separated by spaces");
  options.add("num_samples", &num_samples, "samples, decoded as one batch").between(1, 4096);
  add_sampling_options(options);
}

void SampleOptions::add_sampling_options(Options& options) {
  const auto with_default = [](const char* help, auto value) {
    return fmt::format("{} [the model's, or {}]", help, value);
  };
  const Heading sampling(options, "Sampling");
  options
      .add("max_new_tokens", &max_new_tokens,
           with_default("tokens to generate", defaults.max_new_tokens))
      .alias("k")
      .alias("max_tokens")
      .at_least(0);
  options.add("temperature", &temperature, with_default("0 is greedy", defaults.temperature))
      .alias("temp")
      .between(0, 1e6);
  options.add("top_k", &top_k, with_default("keep this many tokens; 0 is off", defaults.top_k))
      .at_least(0);
  options.add("top_p", &top_p, with_default("keep this share of the probability", 1)).between(0, 1);
  options
      .add("min_p", &min_p, with_default("drop tokens below this share of the top probability", 0))
      .between(0, 1);
  options
      .add("repetition_penalty", &repetition_penalty,
           with_default("divides the logit of each token seen so far", 1))
      .between(1e-6, 1e6);
  options
      .add("presence_penalty", &presence_penalty, "taken off the logit of each token already drawn")
      .between(-1e6, 1e6);
  options.add("frequency_penalty", &frequency_penalty, "the same, for each time it was drawn")
      .between(-1e6, 1e6);
  options.add("seed", &seed, "of the draws [random]");
  options.add("stop", &stop, "end before this text; may be repeated");
  options.add("ignore_eos", &ignore_eos, "go on past the end-of-text token");
  options.add("speculate", &speculate, "speculative decoding: draft up to this many tokens")
      .between(0, GenerationRequest::kLongestDraft);
  const Heading chat(options, "Chat");
  options.add("system", &system, "a system turn before the conversation");
  options.add("chat_template", &chat_template, "a Jinja file, chatml or a model [the model's]");
  options.add("trust_special_tokens", &trusts_special_tokens,
              "a special token that is typed in a message becomes that token");
  reply.add_options(options);
}

GenerationRequest SampleOptions::request_for(const ModelSource& source) const {
  if (!prompt.empty() && !file.empty()) refuse("give a prompt with -p or with -f, not both");
  const RequestMaker maker(source, chat_template);
  const std::string text = file.empty() ? prompt : read_prompt_file(file);
  if (text.empty() && !prompt_ids.empty() && !is_chat()) return maker.from_ids(*this, prompt_ids);
  return maker.from_prompt(*this, text);
}

RequestMaker::RequestMaker(const ModelSource& source, std::string chat_template)
    : source_(source), template_name_(std::move(chat_template)) {
  for (int32_t id = 0; source.tokenizer && id < source.spec.vocab_size; ++id) {
    if (source.tokenizer->bytes_of(id).empty()) textless_.push_back(id);
  }
}

const ChatTemplate& RequestMaker::chat_template() const {
  if (!source_.tokenizer) refuse("{} has no tokenizer, so it cannot chat", source_.name);
  const std::scoped_lock lock(lock_);
  if (!template_) {
    const auto tokenizer = with_chat_template(source_.tokenizer, template_name_);
    form_ = std::make_shared<ReplyForm>(template_.emplace(tokenizer), *tokenizer);
  }
  return *template_;
}

GenerationRequest RequestMaker::from_ids(const SampleOptions& options,
                                         std::vector<int32_t> prompt) const {
  GenerationRequest continuation = request(options, std::move(prompt), -1);
  constrain_text(continuation, options.reply, source_.tokenizer.get());
  return finished(std::move(continuation), options);
}

GenerationRequest RequestMaker::finished(GenerationRequest request,
                                         const SampleOptions& options) const {
  if (!options.reply.is_compiled_later) compile_constraint(request, source_);
  return request;
}

GenerationRequest RequestMaker::from_text(const SampleOptions& options, std::string_view text) const
    try {
  if (text.empty()) return from_ids(options, default_prompt(source_));
  if (!source_.tokenizer) {
    refuse_unread_tokenizer(source_.folder);
    return from_ids(options, parse_ids(text));
  }
  std::vector<int32_t> ids = source_.tokenizer->prefix();
  source_.tokenizer->encode_part(text, Origin::start, ids);
  if (has_typed_bos(*source_.tokenizer, ids)) {
    ids.erase(ids.begin(), ids.begin() + std::ssize(source_.tokenizer->prefix()));
    note_once("note: the prompt begins with BOS, so no other is added");
  }
  return from_ids(options, std::move(ids));
} catch (const UnknownCharacter& error) {
  refuse_character(text, error);
}

GenerationRequest RequestMaker::from_chat(const SampleOptions& options, Chat chat) const {
  const auto is_system = [](const jinja::Value& message) {
    return has_role(message, "system") || has_role(message, "developer");
  };
  if (!options.system.empty() && (chat.messages.empty() || !is_system(chat.messages[0]))) {
    chat.add("system", options.system);
    std::rotate(chat.messages.begin(), chat.messages.end() - 1, chat.messages.end());
  }
  options.reply.add_variables(chat);
  const jinja::Entries variables = chat.variables;
  chat = chat_template().as_prompt(std::move(chat), options.trusts_special_tokens);
  GenerationRequest reply =
      request(options, chat_template().encode(chat), chat_template().end_of_turn());
  reply.starts_text = chat.add_generation_prompt;
  reply.skips_special_tokens = options.skip_special_tokens.value_or(true);
  chat.variables = variables;  // A tool's schema is enforced as it was given.
  prepare_reply(reply, options.reply, chat, chat_template(), form_, *source_.tokenizer);
  return finished(std::move(reply), options);
}

GenerationRequest RequestMaker::from_prompt(const SampleOptions& options, const std::string& text,
                                            Chat chat) const try {
  if (options.is_chat() && (text.empty() || options.pre_tokenized || !source_.tokenizer)) {
    refuse(
        "--instruct, --system and --chat-template need a prompt in text, and a model with a "
        "tokenizer");
  }
  if (valid_length(text) < text.size())
    refuse("the prompt is not UTF-8 at byte {}", valid_length(text) + 1);
  if (options.pre_tokenized && !text.empty()) return from_ids(options, parse_ids(text));
  if (!options.is_chat()) return from_text(options, text);
  chat.add("user", text);
  return from_chat(options, std::move(chat));
} catch (const UnknownCharacter& error) {
  refuse_character(text, error);
}

GenerationRequest RequestMaker::request(const SampleOptions& options, std::vector<int32_t> prompt,
                                        int32_t end_of_turn) const {
  const GenerationConfig& own = source_.generation;
  own.note_unapplied(options.max_new_tokens.has_value());
  GenerationRequest request{
      .prompt = std::move(prompt),
      .max_new_tokens = options.max_new_tokens ? *options.max_new_tokens
                                               : own["max_new_tokens"].integer(
                                                     0, INT32_MAX, options.defaults.max_new_tokens),
      .samples = options.num_samples,
      .sampling = sampling_of(options, own),
      .stop_tokens =
          own["eos_token_id"] ? token_ids_in(own["eos_token_id"]) : source_.spec.eos_tokens,
      .stop_strings = options.stop.empty() ? own.stop_strings() : options.stop,
      .speculate = options.speculate,
      .skips_special_tokens = options.skip_special_tokens.value_or(false)};
  for (const std::string& stop : request.stop_strings) {
    if (valid_length(stop) < stop.size()) refuse("a stop string is not UTF-8");
  }
  if (request.stop_tokens.empty() && source_.tokenizer)
    request.stop_tokens = {source_.tokenizer->eos()};
  if (end_of_turn >= 0) request.stop_tokens.push_back(end_of_turn);
  if (options.ignore_eos) request.stop_tokens.clear();
  request.kept_tokens = opening_length(source_.tokenizer.get(), request.prompt);
  request.banned_tokens = banned_tokens(source_, textless_, request.stop_tokens);
  request.check(source_.spec.vocab_size, source_.spec.context);
  return request;
}

void compile_constraint(GenerationRequest& request, const ModelSource& source) {
  if (request.grammar.empty() || request.constraint) return;
  request.constraint = compile_grammar(source.tokenizer, source.spec.vocab_size, request.grammar);
}

uint32_t random_seed() { return Group::world().from_first(std::random_device()()); }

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

}  // namespace backspool
