// A template gives one text, and does not say where a message went. Usually the conversation up to
// a reply renders as a start of the whole, and that tells. But Qwen3's template keeps the reasoning
// of the last reply only, and Mistral's moves the system turn to the last question. There, a
// neighbouring message is replaced by a marker, and what that leaves unchanged tells instead.
#include "framework/data/chat/replies.h"

#include <algorithm>
#include <set>

#include "framework/data/text.h"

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
    for (const std::string& closing : format_.closings()) {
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
    for (const std::string& closing : format_.closings()) {
      const size_t at = whole_.find(closing, bound);
      if (at != std::string_view::npos && trimmed(whole_.substr(bound, at - bound)).empty())
        return at + closing.size();
    }
    return bound;
  }

 private:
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
    if (marked < messages) {
      jinja::Entries entries = chat.messages[marked].entries();
      jinja::put(entries, "content", kMarker);
      chat.messages[marked] = entries;
    }
    return messages > 0 ? format_.render(chat).text : "";
  } catch (const InputError&) {
    return "";
  }

  const ChatTemplate& format_;
  const Chat& chat_;
  std::string_view whole_;
};

}  // namespace

std::vector<Range> find_replies(const ChatTemplate& format, const Conversation& conversation,
                                const jinja::Rendering& whole) {
  const bool is_marked = format.marks_replies(conversation.chat);
  const auto turns = std::ranges::count_if(
      conversation.chat.messages,
      [](const jinja::Value& message) { return *message.find("role") == "assistant"; });
  if (is_marked && turns == std::ssize(conversation.replies)) return whole.generations;
  const ReplyFinder finder(format, conversation.chat, whole.text);
  std::vector<Range> replies;
  for (const size_t reply : conversation.replies) {
    const size_t start =
        std::max<size_t>(finder.start_of(reply), replies.empty() ? 0 : replies.back().end);
    const Range found{static_cast<int64_t>(start),
                      static_cast<int64_t>(finder.end_of(reply, start))};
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
