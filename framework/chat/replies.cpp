// A template gives one text, and does not say where a message went. Usually the conversation up to
// a reply renders as a start of the whole, and that tells. But Qwen3's template keeps the reasoning
// of the last reply only, and Mistral's moves the system turn to the last question. There, a
// neighbouring message is replaced by a marker, and what that leaves unchanged tells instead.
//
// That takes a few renderings for each reply, so a long conversation is studied in excerpts.
#include "framework/chat/replies.h"

#include <algorithm>
#include <optional>
#include <set>

#include "framework/io/text.h"

namespace backspool {
namespace {

constexpr std::string_view kMarker = "\uE000marker\uE001";

size_t shared_start(std::string_view a, std::string_view b) {
  size_t length = std::ranges::mismatch(a, b).in1 - a.begin();
  while (length > 0 && length < a.size() && (a[length] & 0xc0) == 0x80) --length;
  return length;
}

class ReplyFinder {
 public:
  ReplyFinder(const ChatTemplate& format, const Chat& chat, std::string_view whole)
      : format_(format), chat_(chat), whole_(whole) {}

  /// It begins no earlier than the byte `from`.
  Range find(size_t reply, int64_t from) const {
    const size_t start = std::max<size_t>(start_of(reply), from);
    return {static_cast<int64_t>(start), static_cast<int64_t>(end_of(reply, start))};
  }

 private:
  size_t start_of(size_t reply) const {
    const std::string prompt = variant(reply, true);
    if (!prompt.empty() && whole_.starts_with(prompt)) return prompt.size();
    if (reply == 0) return content_of(reply);
    const std::string marked = variant(count(), false, reply - 1);
    const std::string marked_prompt = variant(reply, true, reply - 1);
    const size_t at = marked.rfind(kMarker), prompt_at = marked_prompt.rfind(kMarker);
    if (at == std::string::npos || prompt_at == std::string::npos) return content_of(reply);
    // A prompt may go further than a finished reply's header, as with an opening <think>.
    const std::string_view asked = std::string_view(marked_prompt).substr(prompt_at);
    std::string_view rest = std::string_view(marked).substr(at);
    const size_t shared = shared_start(rest, asked);
    rest.remove_prefix(shared);
    if (!whole_.ends_with(rest)) return content_of(reply);
    const size_t start = whole_.size() - rest.size();
    // Or it may differ before the header, as where Hermes ends a tool's result.
    const std::string header = prompt.substr(shared_start(prompt, variant(reply, false)));
    if (header.empty() || shared + header.size() > asked.size()) return start;
    const size_t found = whole_.find(header, start - std::min(start, header.size() - 1));
    return found != std::string_view::npos && found < content_of(reply) ? found + header.size()
                                                                        : start;
  }

  size_t end_of(size_t reply, size_t start) const {
    const size_t bound = std::max(bound_of(reply, start), start);
    std::set<size_t> ends;
    for (const std::string& closing : format_.habits().closings) {
      for (size_t at = start;
           (at = whole_.substr(0, bound).find(closing, at)) != std::string_view::npos;)
        ends.insert(at += closing.size());
    }
    // Reasoning may have a closing before the content, and a template may add a turn of its own.
    if (ends.size() > 1 && chat_.messages[reply].find("tool_calls") == nullptr) {
      const auto first = ends.upper_bound(end_of_content(reply));
      if (first != ends.end()) return *first;
    }
    if (!ends.empty()) return *ends.rbegin();
    // Some models end their turn by beginning the next.
    for (const std::string& closing : format_.habits().closings) {
      const size_t at = whole_.find(closing, bound);
      if (at != std::string_view::npos && trimmed(whole_.substr(bound, at - bound)).empty())
        return at + closing.size();
    }
    return bound;
  }

  size_t count() const { return chat_.messages.size(); }

  /// A place between a reply and the content of the next message that the template does not drop.
  size_t bound_of(size_t reply, size_t start) const {
    if (reply + 1 == count()) return whole_.size();
    const std::string so_far = variant(reply + 1, false);
    if (so_far.size() > start && whole_.starts_with(so_far)) return so_far.size();
    size_t bound = whole_.size();
    for (size_t next = reply + 1; next < count() && bound == whole_.size(); ++next) {
      if (const size_t at = content_of(next); at >= start) bound = at;
    }
    return bound;
  }

  size_t content_of(size_t message) const { return shared_start(whole_, with_marker(message)); }
  size_t end_of_content(size_t message) const {
    const std::string marked = with_marker(message);
    return whole_.rend() -
           std::mismatch(whole_.rbegin(), whole_.rend(), marked.rbegin(), marked.rend()).first;
  }
  std::string with_marker(size_t message) const {
    std::string marked = variant(count(), false, message);
    if (marked.empty()) refuse("the chat template hides where message {} is", message + 1);
    return marked;
  }

  /// Of the first `messages`, with the marker as the content of one. Empty if the template objects.
  std::string variant(size_t messages, bool has_prompt, size_t marked = SIZE_MAX) const try {
    Chat chat = chat_;
    chat.messages.resize(messages);
    chat.add_generation_prompt = has_prompt;
    if (marked < messages)
      chat.messages[marked] = with_field(chat.messages[marked], "content", kMarker);
    return messages > 0 ? format_.render(chat).text : "";
  } catch (const InputError&) {
    return "";
  }

  const ChatTemplate& format_;
  const Chat& chat_;
  std::string_view whole_;
};

/// The same as a ReplyFinder for every reply, in a time that is linear in their number.
class ExcerptFinder {
 public:
  ExcerptFinder(const ChatTemplate& format, const Chat& chat, std::string_view whole)
      : format_(format), chat_(chat), whole_(whole) {
    for (size_t i = 0; i < chat.messages.size(); ++i) {
      if (has_role(chat.messages[i], "user")) questions_.push_back(i);
      if (has_role(chat.messages[i], "assistant")) replies_.push_back(i);
    }
  }

  /// By message.
  std::vector<Range> find_all() const {
    const ReplyFinder in_whole(format_, chat_, whole_);
    std::vector<Range> found(chat_.messages.size());
    int64_t end = 0;
    for (size_t i = 0; i < replies_.size(); ++i) {
      const std::optional<Range> quick = i > 0 ? in_excerpt(i, end) : std::nullopt;
      found[replies_[i]] = quick ? *quick : in_whole.find(replies_[i], end);
      end = found[replies_[i]].end;
    }
    return found;
  }

 private:
  /// The excerpt goes from the reply before this one to the reply after it. It also has what
  /// templates look for elsewhere: the system turn, the question being answered, and whether
  /// another follows. It counts only if the whole, from the end of the reply before, has the very
  /// same text.
  std::optional<Range> in_excerpt(size_t i, int64_t earlier_end) const try {
    const jinja::List& all = chat_.messages;
    const size_t earlier = replies_[i - 1];
    const size_t end = i + 2 < replies_.size() ? replies_[i + 2] : all.size();
    Chat excerpt{{}, chat_.variables, chat_.add_generation_prompt, chat_.time};
    if (has_role(all[0], "system")) excerpt.messages.push_back(all[0]);
    const auto question = std::ranges::lower_bound(questions_, earlier);
    if (question != questions_.begin()) excerpt.messages.push_back(all[*std::prev(question)]);
    const size_t first = excerpt.messages.size();
    for (size_t at = earlier; at < end; ++at) excerpt.messages.push_back(all[at]);
    const auto next = std::ranges::lower_bound(questions_, replies_[i]);
    if (next != questions_.end() && *next >= end) excerpt.messages.push_back(all[*next]);

    const std::string text = format_.render(excerpt).text;
    const ReplyFinder finder(format_, excerpt, text);
    const int64_t from = finder.find(first, 0).end;
    const Range reply = finder.find(first + replies_[i] - earlier, from);
    if (!whole_.substr(earlier_end).starts_with(text.substr(from, reply.end - from)))
      return std::nullopt;
    return Range{reply.first - from + earlier_end, reply.end - from + earlier_end};
  } catch (const InputError&) {
    return std::nullopt;
  }

  const ChatTemplate& format_;
  const Chat& chat_;
  std::string_view whole_;
  std::vector<size_t> questions_, replies_;
};

}  // namespace

std::vector<Range> find_replies(const ChatTemplate& format, const Chat& chat,
                                std::span<const size_t> wanted, const jinja::Rendering& whole) {
  constexpr int64_t kFewReplies = 8;
  const bool is_marked = format.marks_replies(chat);
  const auto turns = std::ranges::count_if(
      chat.messages, [](const jinja::Value& message) { return has_role(message, "assistant"); });
  if (is_marked && turns == std::ssize(wanted)) return whole.generations;
  std::vector<Range> all;
  if (std::ssize(wanted) > kFewReplies) all = ExcerptFinder(format, chat, whole.text).find_all();
  const ReplyFinder finder(format, chat, whole.text);
  std::vector<Range> replies;
  for (const size_t reply : wanted) {
    const Range found =
        all.empty() ? finder.find(reply, replies.empty() ? 0 : replies.back().end) : all[reply];
    if (found.count() > 0) replies.push_back(found);
  }
  if (!is_marked) return replies;
  std::vector<Range> marked = whole.generations;  // Of which only some are to be learnt.
  std::erase_if(marked, [&](Range tagged) {
    return std::ranges::none_of(replies,
                                [&](Range reply) { return reply.within(tagged).count() > 0; });
  });
  return marked;
}

}  // namespace backspool
