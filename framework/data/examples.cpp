#include "framework/data/examples.h"

#include <algorithm>
#include <exception>

#include "framework/chat/replies.h"
#include "framework/core/reporting.h"
#include "framework/data/corpus.h"
#include "framework/data/documents.h"
#include "framework/data/dropped_parts.h"
#include "framework/io/text.h"

namespace backspool {
namespace {

/// Finds tokens by their bytes in a text, for places that ascend. A token's bytes need not be those
/// of the text, which may be normalised, so this encodes up to the place and compares.
class TokenLocator {
 public:
  TokenLocator(const Tokenizer& tokenizer, std::string_view text, std::span<const int32_t> ids)
      : tokenizer_(tokenizer), text_(text), ids_(ids) {}

  /// How many tokens lie before a byte. With `takes_part`, so does one that it falls within.
  int64_t tokens_before(size_t byte, bool takes_part) {
    const std::string_view part = text_.substr(byte_, byte - byte_);
    std::vector<int32_t> own;
    tokenizer_.encode_part(part, origin_, own, kSeam);
    auto [other, next] = std::ranges::mismatch(own, ids_.subspan(token_));
    const auto size_of = [&](int32_t id) { return std::ssize(tokenizer_.bytes_of(id)); };
    const std::string_view last = own.empty() ? "" : tokenizer_.bytes_of(own.back());
    if (other == own.end() && tokenizer_.added_token(last) >= 0 && part.ends_with(last)) {
      // Nothing before an added token changes what follows it, so the next search starts there.
      byte_ = byte - last.size();
      token_ = next - ids_.begin() - 1;
      origin_ = byte_ == 0 ? Origin::start : Origin::after_token;
    } else if (other == own.end() && part.size() > kLongSearch && can_cut(byte)) {
      byte_ = byte;
      token_ = next - ids_.begin();
      origin_ = Origin::continued;
    }
    int64_t left = 0;
    for (; other != own.end(); ++other) left += size_of(*other);
    while (next != ids_.end() && left > 0 && (takes_part || left >= size_of(*next)))
      left -= size_of(*next++);
    return next - ids_.begin();
  }

 private:
  static constexpr size_t kLongSearch = 512;

  bool can_cut(size_t byte) const {
    const std::string_view around = text_.substr(byte - kLongSearch, 2 * kLongSearch);
    return around.find(kSeam) == std::string_view::npos && tokenizer_.can_cut(text_, byte);
  }

  const Tokenizer& tokenizer_;
  std::string_view text_;
  std::span<const int32_t> ids_;
  size_t byte_ = 0, token_ = 0;
  Origin origin_ = Origin::start;
};

uint64_t digest_of(const Example& example) {
  std::vector<int32_t> marked = example.ids;
  for (size_t i = 0; i < marked.size(); ++i) marked[i] = example.counts[i] ? ~marked[i] : marked[i];
  return checksum({reinterpret_cast<const char*>(marked.data()), marked.size() * sizeof(int32_t)});
}

/// Takes whole documents and conversations, and encodes a batch of them at a time.
class ExampleEncoder {
 public:
  ExampleEncoder(const std::shared_ptr<const Tokenizer>& tokenizer, const DataRules& rules,
                 int64_t vocab_size, const std::tm& time)
      : tokenizer_(*tokenizer),
        rules_(rules),
        vocab_size_(vocab_size),
        time_(time),
        start_(document_start(*tokenizer, rules)) {
    if (!tokenizer->chat_settings().templates.empty()) format_.emplace(tokenizer);
    reads_clock_ = format_ && format_->reads_clock();
  }

  void add(DocumentPiece record) {
    batch_.push_back(std::move(record));
    if (batch_.size() >= 1024) encode_batch();
  }

  void add(const TokenStream& document) {
    encode_batch();
    Example example{std::vector<int32_t>(document.size()), std::vector<bool>(document.size(), true),
                    true};
    document.read(0, example.ids);
    examples_.push_back(std::make_shared<Example>(finished(std::move(example))));
  }

  Examples take() {
    encode_batch();
    return std::move(examples_);
  }

 private:
  static Example finished(Example example) {
    if (example.size() > 0) example.counts[0] = false;
    example.digest = digest_of(example);
    return example;
  }

  /// With `counts_all`, so does all but what is `skipped`. `start` goes first, if it is not there.
  Example marked(const std::string& text, const std::vector<Range>& replies, bool counts_all,
                 std::span<const int32_t> start, const std::vector<Range>& skipped = {}) const {
    Example example;
    tokenizer_.encode_part(text, Origin::start, example.ids, kSeam);
    const bool has_start = std::ranges::mismatch(start, example.ids).in1 == start.end();
    const int64_t added = has_start ? 0 : std::ssize(start);
    example.counts.assign(added + example.size(), counts_all);
    for (const bool counts : {true, false}) {
      TokenLocator locator(tokenizer_, text, example.ids);
      for (const Range reply : counts ? replies : skipped) {
        const int64_t first = added + locator.tokens_before(reply.first, false);
        const int64_t end = added + locator.tokens_before(reply.end, true);
        for (int64_t i = first; i < end; ++i) example.counts[i] = counts;
        if (counts) example.reply_ends.push_back(end);
      }
    }
    example.ids.insert(example.ids.begin(), start.begin(), start.begin() + added);
    return example;
  }

  /// As a document, with BOS and EOS.
  Example joined(const std::string& prompt, const std::string& reply, bool counts_all) const {
    const std::string text = prompt + reply + (tokenizer_.eos() < 0 ? "\n" : "");
    std::vector<Range> replies;
    if (!counts_all) replies = {{std::ssize(prompt), std::ssize(text)}};
    Example example = marked(text, replies, counts_all, start_);
    if (tokenizer_.eos() >= 0 &&
        (reply.empty() || example.size() == 0 || example.ids.back() != tokenizer_.eos())) {
      example.ids.push_back(tokenizer_.eos());
      example.counts.push_back(true);
    }
    example.reply_ends = {example.size()};
    return finished(std::move(example));
  }

  /// Whether a conversation is a prompt that has been through the template, and its completion.
  static bool is_templated(const TemplateHabits& habits, const Conversation& conversation) {
    if (!conversation.pair || conversation.chat.messages.size() != 2) return false;
    if (conversation.replies.empty() || habits.first_marker.empty()) return false;
    std::string_view prompt = trimmed(conversation.pair->first);
    if (prompt.starts_with(habits.bos)) prompt = trimmed(prompt.substr(habits.bos.size()));
    return prompt.starts_with(habits.first_marker) &&
           std::ranges::any_of(habits.reply_headers,
                               [&](const std::string& header) { return prompt.ends_with(header); });
  }

  /// A special token at the end of a reply is dropped, since the template ends the reply.
  Chat normalized(const ChatTemplate& format, Chat chat, std::vector<std::string>& remarks) const {
    std::set<std::string> last, typed;
    for (jinja::Value& message : chat.messages) {
      if (rules_.trusts_special_tokens || !has_role(message, "assistant")) continue;
      const std::string& content = message.find("content")->string();
      message = with_field(message, "content", format.typed_tokens().without_last(content, last));
    }
    chat = format.normalized(std::move(chat), rules_.trusts_special_tokens, &typed);
    for (const std::string& token : last)
      remarks.push_back(
          fmt::format("{} is typed at the end of a reply, and is dropped", excerpt(token)));
    for (const std::string& token : typed) {
      remarks.push_back(fmt::format(
          "{} is typed in a message, and stays text without trust_special_tokens", excerpt(token)));
    }
    return chat;
  }

  /// Whether there is a BOS is the template's choice, unless one is asked for.
  std::span<const int32_t> asked_start() const {
    return rules_.add_bos == "true" ? start_ : std::span<const int32_t>();
  }

  Example completed(const ChatTemplate& format, std::string text,
                    const std::string& completion) const {
    const TemplateHabits& habits = format.habits();
    std::vector<std::string> remarks = {
        "a prompt has been through the chat template, and is taken as it is"};
    Chat chat;
    chat.add("assistant", completion);
    if (!trimmed(text).starts_with(habits.bos)) text.insert(0, habits.bos);
    const int64_t first = std::ssize(text);
    const std::string reply =
        normalized(format, chat, remarks).messages[0].find("content")->string();
    text += reply.ends_with(habits.reply_ending) ? reply : reply + habits.reply_ending;
    Example example =
        marked(text, {{first, std::ssize(text)}}, rules_.train_on == "all", asked_start());
    example.remarks = std::move(remarks);
    return finished(std::move(example));
  }

  Example templated(const ChatTemplate& format, Conversation conversation,
                    const std::tm& time) const {
    if (conversation.pair && is_templated(format.habits(), conversation))
      return completed(format, conversation.pair->first, conversation.pair->second);
    std::vector<std::string> remarks;
    Chat& chat = conversation.chat;
    chat.time = time;
    chat = normalized(format, std::move(chat), remarks);
    keep_every_part(format, conversation, remarks);
    jinja::Rendering whole = format.render(chat);
    std::vector<Range> replies = find_replies(format, chat, conversation.replies, whole);
    const bool counts_all = rules_.train_on == "all";
    std::vector<size_t> unlearnt;
    for (size_t i = 0; counts_all && i < chat.messages.size(); ++i) {
      if (has_role(chat.messages[i], "assistant") &&
          !std::ranges::binary_search(conversation.replies, i))
        unlearnt.push_back(i);
    }
    const std::vector<Range> skipped = find_replies(format, chat, unlearnt, whole);
    const jinja::Value& last = chat.messages.back();
    if (has_role(last, "assistant") && last.find("tool_calls") == nullptr &&
        !format.marks_replies(chat)) {  // Or the model would not learn to stop.
      const bool counts = !replies.empty() && replies.back().end == std::ssize(whole.text);
      whole.text += format.habits().unwritten_ending;
      if (counts) replies.back().end = std::ssize(whole.text);
    }
    Example example = marked(whole.text, replies, counts_all, asked_start(), skipped);
    example.remarks = std::move(remarks);
    return finished(std::move(example));
  }

  Example encode(const DocumentPiece& record) const {
    const Conversation* conversation = record.conversation.get();
    if (conversation == nullptr) {
      Example example = joined("", record.text, true);
      example.is_document = true;
      return example;
    }
    if (format_) {
      Example example = templated(*format_, *conversation, time_);
      if (reads_clock_) example.digest = templated(*format_, *conversation, {.tm_mday = 1}).digest;
      return example;
    }
    if (conversation->pair && conversation->replies.empty())
      return finished(marked(conversation->pair->first, {}, rules_.train_on == "all", start_));
    if (!conversation->pair)
      refuse(
          "messages need a chat template, and the model has none; set chat_template to chatml, to "
          "a model or to a Jinja file");
    return joined(conversation->pair->first, conversation->pair->second, rules_.train_on == "all");
  }

  std::shared_ptr<const Example> encode_or_refuse(const DocumentPiece& record) const try {
    const auto example = std::make_shared<Example>(encode(record));
    if (example->size() > 0 && std::ranges::max(example->ids) >= vocab_size_)
      refuse("token id {} is past the model's vocabulary of {}", std::ranges::max(example->ids),
             vocab_size_);
    return example;
  } catch (const InputError& error) {
    refuse("{}: {}", record.place, error.what());
  }

  void encode_batch() {
    const size_t first = examples_.size();
    examples_.resize(first + batch_.size());
    std::vector<std::exception_ptr> failures(batch_.size());
#pragma omp parallel for schedule(dynamic)
    for (size_t i = 0; i < batch_.size(); ++i) {
      try {
        examples_[first + i] = encode_or_refuse(batch_[i]);
      } catch (...) {
        failures[i] = std::current_exception();
      }
    }
    for (const std::exception_ptr& failure : failures) {
      if (failure) std::rethrow_exception(failure);
    }
    batch_.clear();
    check_stop();
    progress_.update(std::ssize(examples_));
  }

  const Tokenizer& tokenizer_;
  const DataRules& rules_;
  int64_t vocab_size_;
  std::tm time_;
  std::vector<int32_t> start_;
  std::optional<ChatTemplate> format_;
  bool reads_clock_ = false;
  std::vector<DocumentPiece> batch_;
  Examples examples_;
  Progress progress_{"tokenizing", "examples", 0};
};

}  // namespace

int64_t Example::counted() const { return std::count(counts.begin(), counts.end(), true); }

Example Example::slice(Range tokens) const {
  tokens = tokens.within({0, size()});
  Example part{{ids.begin() + tokens.first, ids.begin() + tokens.end},
               {counts.begin() + tokens.first, counts.begin() + tokens.end},
               is_document,
               digest};
  if (part.size() > 0) part.counts[0] = false;
  return part;
}

Examples read_examples(std::span<const DataFile> files,
                       const std::shared_ptr<const Tokenizer>& tokenizer, const DataRules& rules,
                       int64_t vocab_size, const std::tm& time) {
  ExampleEncoder encoder(tokenizer, rules, vocab_size, time);
  for (const DataFile& file : files) {
    if (file.holds_records()) {
      for_each_piece(file, rules, false,
                     [&](DocumentPiece record) { encoder.add(std::move(record)); });
    } else {
      encoder.add(load_corpus({&file, 1}, tokenizer.get(), rules, vocab_size).tokens);
    }
  }
  return encoder.take();
}

Examples encode_examples(const std::function<void(const PieceSink&)>& read,
                         const std::shared_ptr<const Tokenizer>& tokenizer, const DataRules& rules,
                         int64_t vocab_size, const std::tm& time) {
  ExampleEncoder encoder(tokenizer, rules, vocab_size, time);
  read([&](DocumentPiece record) { encoder.add(std::move(record)); });
  return encoder.take();
}

}  // namespace backspool
