#include "server/reply.h"

#include <algorithm>
#include <ctime>
#include <random>

#include "framework/io/text.h"

namespace backspool::server {
namespace {

/// JSON has no infinity, and OpenAI writes this in its place.
double finite(float logprob) { return logprob > -9999 ? decimal(logprob) : -9999; }

/// A token that is not whole characters is spelled as OpenAI spells it.
std::string spelling(std::string_view bytes) {
  if (valid_length(bytes) == bytes.size()) return std::string(bytes);
  std::string text = "bytes:";
  for (const char byte : bytes) text += fmt::format("\\x{:02x}", static_cast<uint8_t>(byte));
  return text;
}

/// Finds the characters that hold ever later bytes of a text.
class CharacterCounter {
 public:
  explicit CharacterCounter(std::string_view text) : text_(text) {}

  int64_t at(int64_t byte) {
    for (; next_ < std::min(byte, std::ssize(text_)); ++next_)
      count_ += next_ + 1 == std::ssize(text_) || (text_[next_ + 1] & 0xc0) != 0x80 ? 1 : 0;
    return count_;
  }
  int64_t all() { return at(std::ssize(text_)); }

 private:
  std::string_view text_;
  int64_t next_ = 0, count_ = 0;
};

template <class T>
void append(std::vector<T>& to, std::vector<T>& more) {
  to.insert(to.end(), std::make_move_iterator(more.begin()), std::make_move_iterator(more.end()));
}

}  // namespace

Reply::Reply(const ApiRequest& request, const Tokenizer* tokenizer, const std::string& model_name)
    : tokenizer_(tokenizer),
      is_chat_(request.is_chat),
      streams_(request.streams),
      includes_usage_(request.includes_usage),
      echoes_(request.echoes),
      has_logprobs_(request.has_logprobs),
      samples_(request.requests[0].samples),
      unfinished_(samples_ * std::ssize(request.requests)),
      stop_tokens_(request.requests[0].stop_tokens),
      choices_(unfinished_) {
  for (Choice& choice : choices_) choice.parser = ReplyParser(request.requests[0].reply);
  for (size_t i = 0; i < request.requests.size(); ++i) {
    Prompt& prompt = prompts_.emplace_back(Prompt{request.requests[i].prompt});
    if (!request.prompts.empty()) prompt.bytes = request.prompts[i];
    prompt.characters = CharacterCounter(prompt.bytes).all();
  }
  std::random_device random;
  opening_ = fmt::format(
      R"({{"id":"{}-{:08x}{:08x}{:08x}","object":"{}","created":{},"model":{},"choices":[)",
      is_chat_ ? "chatcmpl" : "cmpl", random(), random(), random(),
      !is_chat_  ? "text_completion"
      : streams_ ? "chat.completion.chunk"
                 : "chat.completion",
      std::time(nullptr), compact(model_name));
  // OpenAI's clients make a choice of its first chunk, at the next index, and then add that chunk
  // to it. So each is opened in order, with nothing that could count twice.
  for (int64_t index = 0; is_chat_ && streams_ && index < unfinished_; ++index) {
    add_event({{"index", index},
               {"delta", {{"role", "assistant"}, {"content", ""}}},
               {"logprobs", has_logprobs_ ? chat_logprobs({}) : JsonValue()},
               {"finish_reason", nullptr}});
  }
}

void Reply::add_event(const JsonValue& choice) {
  events_ += fmt::format("data: {}{}]{}}}\n\n", opening_, compact(choice),
                         includes_usage_ ? R"(,"usage":null)" : "");
}

void Reply::add(TextUpdate update) {
  if (update.finish != Finish::not_yet) {
    finish_reason(update);  // It throws for a failure.
    --unfinished_;
  }
  if (update.sample == 0) {
    int64_t& cached = prompts_[update.request].cached_tokens;
    cached = std::max(cached, update.cached_tokens);
  }
  drawn_tokens_ += std::ssize(update.tokens);
  const int64_t index = update.request * samples_ + update.sample;
  Choice& choice = choices_[index];
  choice.parts.append(choice.parser.add(update.text, update.finish != Finish::not_yet));
  TextUpdate& unsent = choice.unsent;
  unsent.text += update.text;
  unsent.finish = update.finish;
  if (has_logprobs_) {
    append(unsent.prompt_scores, update.prompt_scores);
    append(unsent.tokens, update.tokens);
    append(unsent.offsets, update.offsets);
  }
  if (!streams_ || (choice.parts.empty() && unsent.finish == Finish::not_yet)) return;
  add_event(take_choice(index));
  if (!is_finished()) return;
  if (includes_usage_) events_ += fmt::format("data: {}],\"usage\":{}}}\n\n", opening_, usage());
  events_ += "data: [DONE]\n\n";
}

std::string Reply::whole() {
  std::string body = opening_;
  for (int64_t index = 0; index < std::ssize(choices_); ++index)
    body += (index > 0 ? "," : "") + compact(take_choice(index));
  return body + "],\"usage\":" + usage() + "}";
}

JsonValue Reply::take_choice(int64_t index) {
  Choice& choice = choices_[index];
  const Prompt& prompt = prompts_[index / samples_];
  const TextUpdate part = std::exchange(choice.unsent, {});
  const ReplyParts parts = std::exchange(choice.parts, {});
  const bool echoes = echoes_ && !std::exchange(choice.has_begun, true);
  JsonValue json;
  json["index"] = index;
  if (is_chat_) {
    json[streams_ ? "delta" : "message"] = message_of(parts);
  } else {
    json["text"] = echoes ? repaired(prompt.bytes) + part.text : part.text;
  }
  json["logprobs"] = nullptr;
  json["finish_reason"] =
      part.finish == Finish::not_yet ? JsonValue() : finish_reason(part, choice.parser.calls() > 0);
  if (!has_logprobs_) return json;

  std::vector<Placed> tokens;
  const ScoredToken opener{.id = prompt.ids[0]};
  if (echoes) {
    // Counted back from the end, since BOS and a space may have been put before the text.
    int64_t byte = std::ssize(prompt.bytes);
    for (const int32_t id : prompt.ids) byte -= std::ssize(bytes_of(id));
    CharacterCounter characters(prompt.bytes);
    tokens.push_back({&opener, 0, false});
    for (const ScoredToken& token : part.prompt_scores) {
      byte += std::ssize(bytes_of(tokens.back().token->id));
      tokens.push_back({&token, characters.at(byte)});
    }
  }
  CharacterCounter characters(part.text);
  for (size_t i = 0; i < part.tokens.size(); ++i) {
    const int64_t byte = part.offsets[i] - choice.sent_bytes;
    // A chat lists only its text's tokens. Scorers count on a completion to list all it drew.
    if (is_chat_ && part.finish == Finish::stop &&
        (byte >= std::ssize(part.text) || std::ranges::count(stop_tokens_, part.tokens[i].id) > 0))
      break;
    tokens.push_back(
        {&part.tokens[i], prompt.characters + choice.sent_characters + characters.at(byte)});
  }
  choice.sent_bytes += std::ssize(part.text);
  choice.sent_characters += characters.all();
  json["logprobs"] = is_chat_ ? chat_logprobs(tokens) : completion_logprobs(tokens);
  return json;
}

JsonValue Reply::message_of(const ReplyParts& parts) const {
  JsonValue message;
  if (!streams_) message["role"] = "assistant";
  message["content"] =
      parts.text.empty() && !parts.calls.empty() ? JsonValue() : JsonValue(parts.text);
  if (!parts.reasoning.empty()) message["reasoning_content"] = parts.reasoning;
  for (const ParsedCall& call : parts.calls) {
    JsonValue& entry =
        message["tool_calls"].emplace_back(call_as_json({call.id, call.name, call.arguments}));
    if (streams_) entry["index"] = call.index;
  }
  return message;
}

JsonValue Reply::completion_logprobs(const std::vector<Placed>& tokens) const {
  JsonValue texts = JsonValue::array(), logprobs = texts, likeliest = texts, offsets = texts;
  for (const auto& [token, offset, is_scored] : tokens) {
    texts.push_back(spelling(bytes_of(token->id)));
    offsets.push_back(offset);
    logprobs.push_back(is_scored ? JsonValue(finite(token->logprob)) : JsonValue());
    JsonValue& top = likeliest.emplace_back();
    if (!is_scored) continue;
    // The token itself is always listed. Of two with one spelling, the likelier stays.
    for (const auto& [id, logprob] : token->alternatives)
      top.emplace(spelling(bytes_of(id)), finite(id == token->id ? token->logprob : logprob));
    top.emplace(texts.back().get<std::string>(), finite(token->logprob));
  }
  return {{"tokens", std::move(texts)},
          {"token_logprobs", std::move(logprobs)},
          {"top_logprobs", std::move(likeliest)},
          {"text_offset", std::move(offsets)}};
}

JsonValue Reply::chat_logprobs(const std::vector<Placed>& tokens) const {
  const auto entry_for = [&](int32_t id, float logprob) -> JsonValue {
    const std::string bytes = bytes_of(id);
    return {{"token", spelling(bytes)},
            {"logprob", finite(logprob)},
            {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
  };
  JsonValue content = JsonValue::array();
  for (const Placed& placed : tokens) {
    JsonValue& top =
        content.emplace_back(entry_for(placed.token->id, placed.token->logprob))["top_logprobs"];
    top = JsonValue::array();
    for (const auto& [id, logprob] : placed.token->alternatives)
      top.push_back(entry_for(id, logprob));
  }
  return {{"content", std::move(content)}};
}

std::string Reply::bytes_of(int32_t id) const {
  return tokenizer_ != nullptr ? std::string(tokenizer_->bytes_of(id)) : fmt::format(" {}", id);
}

std::string Reply::usage() const {
  int64_t read = 0, cached = 0;
  for (const Prompt& prompt : prompts_) {
    read += std::ssize(prompt.ids);
    cached += prompt.cached_tokens;
  }
  return compact({{"prompt_tokens", read},
                  {"completion_tokens", drawn_tokens_},
                  {"total_tokens", read + drawn_tokens_},
                  {"prompt_tokens_details", {{"cached_tokens", cached}}}});
}

}  // namespace backspool::server
