#include "server/api_request.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <random>

#include "framework/core/reporting.h"
#include "framework/grammar/compiler.h"
#include "server/http.h"

namespace backspool::server {
namespace {

constexpr int64_t kMostChoices = 128, kMostStops = 64, kLongestStop = 1024;
/// Of the tokens that one response echoes or gives logprobs for, alternatives included.
constexpr int64_t kMostListed = 4'000'000;

/// Fields that are options of `sample` too.
constexpr std::array kSamplingFields = {
    "temperature",       "top_p", "top_k", "min_p",      "presence_penalty",
    "frequency_penalty", "seed",  "stop",  "ignore_eos", "repetition_penalty"};

std::vector<int32_t> ids_in(const Json& list) {
  if (!list.is_array()) list.refuse_value("it must be a list of token ids");
  std::vector<int32_t> ids;
  for (const Json& id : list.items()) ids.push_back(static_cast<int32_t>(id.integer(0, INT32_MAX)));
  return ids;
}

/// A prompt is a text or a list of ids, and the field has one or a list of them.
std::vector<Json> prompts_in(const Json& field) {
  if (!field.is_array()) return {field};
  std::vector<Json> items = field.items();
  if (items.empty()) field.refuse_value("give a text, token ids, or a list of either");
  return items[0].is_string() || items[0].is_array() ? items : std::vector{field};
}

Setting setting_from(const Option& option, const Json& value) {
  if (option.is_flag()) return {option.name, value.boolean()};
  if (!option.is_list()) {
    const bool is_off =
        value.number() == -1 && option.name == "top_k";  // As other servers have it.
    return {option.name, is_off ? "0" : value.dump()};
  }
  Setting setting{option.name};
  for (const Json& item : value.is_array() ? value.items() : std::vector{value}) {
    if (std::ssize(setting.values.emplace_back(item.string())) > kLongestStop)
      item.refuse_value(fmt::format("the limit is {} bytes", kLongestStop));
  }
  if (std::ssize(setting.values) > kMostStops)
    value.refuse_value(fmt::format("the limit is {} strings", kMostStops));
  return setting;
}

std::map<int32_t, float> biases_in(const Json& field, int64_t vocab_size) {
  std::map<int32_t, float> biases;
  for (const auto& [key, bias] : field.members()) {
    int32_t id = -1;
    const auto [end, error] = std::from_chars(key.begin(), key.end(), id);
    if (error != std::errc() || end != key.end() || id < 0 || id >= vocab_size)
      refuse("logit_bias has the key {}; give token ids below {}", excerpt(key), vocab_size);
    if (std::abs(bias.number()) > 100) bias.refuse_value("it must be from -100 to 100");
    biases[id] = static_cast<float>(bias.number());
  }
  return biases;
}

/// The context is checked here instead, to refuse as OpenAI does.
ModelSource without_context(ModelSource source) {
  source.spec.context = INT32_MAX;
  return source;
}

}  // namespace

ApiReader::ApiReader(const ModelSource& source, std::string model_name, SampleOptions defaults,
                     int64_t context, int64_t most_samples)
    : source_(without_context(source)),
      model_name_(std::move(model_name)),
      defaults_(std::move(defaults)),
      maker_(source_, defaults_.chat_template),
      context_(context),
      most_samples_(most_samples) {
  defaults_.defaults = kOpenAiDefaults;
  // What is wrong with the model or the options is refused now, and not with each request.
  SampleOptions trial = defaults_;
  trial.seed = 0;
  maker_.from_ids(trial, {0});
  try {
    maker_.chat_template();
    can_chat_ = true;
  } catch (const InputError& error) {
    if (defaults_.is_chat()) throw;
    note("note: chat completions will be refused: {}", error.what());
  }
}

void ApiReader::check_model(const std::string& name) const {
  if (name == model_name_) return;
  throw HttpError(
      404, fmt::format("there is no model {}; this server has {}", excerpt(name), model_name_),
      "model", "model_not_found");
}

RequestBody ApiReader::open(std::string_view text) const {
  RequestBody body(text);
  body.read("model", [&](const Json& field) { check_model(field.string(model_name_)); });
  return body;
}

bool ApiReader::find_compiled(ApiRequest& api) const {
  return std::ranges::all_of(api.requests, [&](GenerationRequest& request) {
    if (request.grammar.empty()) return true;
    request.constraint =
        cached_grammar(source_.tokenizer, source_.spec.vocab_size, request.grammar);
    return request.constraint != nullptr;
  });
}

void ApiReader::compile(ApiRequest& api) const {
  for (GenerationRequest& request : api.requests) compile_constraint(request, source_);
}

SampleOptions ApiReader::read_options(RequestBody& body, ApiRequest& api) const {
  SampleOptions options = defaults_;
  Options table;
  options.add_options(table);
  for (const char* field : kSamplingFields) {
    body.read(field, [&](const Json& value) {
      if (value) table.apply({setting_from(table.at(field), value)});
    });
  }
  api.is_seeded = options.seed.value_or(kUnset) != kUnset;
  if (!api.is_seeded) options.seed = 0;  // `complete` draws one for each prompt.
  options.skip_special_tokens = body.flag("skip_special_tokens", true);
  options.num_samples = body.integer("n", 1, kMostChoices, 1);
  read_format(body, options.reply);
  api.streams = body.flag("stream");
  api.includes_usage = body.read(
      "stream_options", [&](const Json& field) { return field["include_usage"].boolean(false); });
  return options;
}

void ApiReader::complete(RequestBody& body, const char* limit_field, int64_t alternatives,
                         ApiRequest& api) const {
  const int64_t limit = body.integer(limit_field, kUnset, INT32_MAX, kUnset);
  const bool is_unlimited = limit == kUnset && body.has(limit_field);
  const auto biases = body.read(
      "logit_bias", [&](const Json& field) { return biases_in(field, source_.spec.vocab_size); });
  body.refuse_the_rest();
  thread_local std::mt19937_64 seeds(uint64_t{std::random_device()()} << 32 |
                                     std::random_device()());
  int64_t listed = 0;
  for (GenerationRequest& request : api.requests) {
    const int64_t length = std::ssize(request.prompt), room = context_ - length;
    if (const int64_t needed = limit >= 0 ? limit : 1; needed > room) {
      throw HttpError(400,
                      fmt::format("the maximum context length is {} tokens, but the prompt has {} "
                                  "and the reply needs {}; shorten one",
                                  context_, length, needed),
                      api.is_chat ? "messages" : "prompt", "context_length_exceeded");
    }
    if (is_unlimited) request.max_new_tokens = kLongestDefault;
    request.max_new_tokens = limit >= 0 ? limit : std::min(request.max_new_tokens, room);
    if (limit < 0 && (api.is_chat || is_unlimited) && api.has_logprobs) {
      const int64_t each = (kMostListed / std::ssize(api.requests) - std::ssize(biases)) /
                               (request.samples * (1 + alternatives)) -
                           (api.echoes ? length : 0);
      request.max_new_tokens = std::min(request.max_new_tokens, std::max<int64_t>(each, 1));
    }
    if (!api.is_seeded) request.sampling.seed = seeds();
    request.logit_bias = biases;
    request.alternatives = alternatives;
    request.scores_prompt = api.echoes && api.has_logprobs;
    listed += std::ssize(biases) +
              request.samples * (1 + alternatives) *
                  ((api.echoes ? length : 0) + (api.has_logprobs ? request.max_new_tokens : 0));
    if (listed > kMostListed) {
      refuse("the request may list more than {} tokens; ask for fewer logprobs, tokens or choices",
             format_count(kMostListed));
    }
  }
}

ApiRequest ApiReader::completion(std::string_view text) const {
  RequestBody body = open(text);
  const int64_t alternatives = body.read("logprobs", [](const Json& field) -> int64_t {
    if (!field || field.dump() == "false") return -1;
    return field.integer(0, GenerationRequest::kMostAlternatives);
  });
  ApiRequest api{.echoes = body.flag("echo"), .has_logprobs = alternatives >= 0};
  SampleOptions options = read_options(body, api);
  body.read("best_of", [&](const Json& field) {
    if (field && field.integer(1, INT32_MAX) > options.num_samples)
      field.refuse_value("more than n is not supported");
  });
  const bool adds_special = body.flag("add_special_tokens", true);
  const auto request_for = [&](const Json& prompt) {
    if (prompt.is_array()) return maker_.from_ids(options, ids_in(prompt));
    if (adds_special) return maker_.from_text(options, prompt.string(""));
    return maker_.from_ids(options, encode_prompt(needed_tokenizer(), prompt.string(""), false));
  };
  body.read("prompt", [&](const Json& field) {
    const std::vector<Json> prompts = prompts_in(field);
    if (std::ssize(prompts) * options.num_samples > most_samples_)
      refuse("the prompts times n pass the limit of {} choices; send fewer", most_samples_);
    for (const Json& prompt : prompts) {
      if (prompt.is_array() && prompt.items().empty()) prompt.refuse_value("it needs a token");
      const GenerationRequest& request = api.requests.emplace_back(request_for(prompt));
      if (!api.echoes && !api.has_logprobs) continue;
      api.prompts.push_back(tokenizer() == nullptr ? prompt_text(nullptr, request.prompt)
                            : prompt.is_array()    ? tokenizer()->decode(request.prompt)
                                                   : prompt.string(""));
    }
  });
  complete(body, "max_tokens", std::max<int64_t>(alternatives, 0), api);
  return api;
}

const Tokenizer& ApiReader::needed_tokenizer() const {
  if (tokenizer() == nullptr) refuse("{} has no tokenizer", model_name_);
  return *tokenizer();
}

std::vector<int32_t> ApiReader::tokenize(std::string_view text) const {
  RequestBody body = open(text);
  std::vector<int32_t> ids;
  if (body.has("messages")) {
    SampleOptions options = defaults_;
    options.seed = 0;
    options.reply.is_compiled_later = true;
    Chat chat = read_chat(body, options.reply);
    ids = blaming("messages", [&] { return maker_.from_chat(options, std::move(chat)).prompt; });
  } else {
    const bool adds_special = body.flag("add_special_tokens", true);
    ids = body.read("prompt", [&](const Json& field) {
      return encode_prompt(needed_tokenizer(), field.string(), adds_special);
    });
  }
  body.refuse_the_rest();
  return ids;
}

std::string ApiReader::detokenize(std::string_view text) const {
  RequestBody body = open(text);
  std::string decoded = body.read(
      "tokens", [&](const Json& field) { return decode_ids(needed_tokenizer(), ids_in(field)); });
  body.refuse_the_rest();
  return decoded;
}

}  // namespace backspool::server
