#include "runs/exporting/gguf/go_template.h"

#include <array>
#include <optional>

#include "framework/chat/chat_template.h"
#include "framework/core/reporting.h"
#include "framework/io/json_writer.h"
#include "framework/io/text.h"

namespace backspool::gguf {
namespace {

constexpr std::string_view kBarePrompt = "{{ .Prompt }}", kSystemMark = "Qz7system";

/// Stands for the text of a turn. The user has the even ones.
std::string turn_mark(int turn) { return fmt::format("Qz7turn{}", turn); }

/// All that a template writes besides the turns' texts. Any part may have the system turn's mark.
struct ChatFrame {
  std::string opening_alone;  ///< Before the first message, if it is the only one,
  std::string opening;        ///< and otherwise.
  std::string before_reply;
  std::string before_user;       ///< After a reply,
  std::string before_last_user;  ///< or this if no message follows.
  std::string ending;            ///< Up to where the model's reply begins.

  std::string around(int turns) const {
    std::string text = (turns == 1 ? opening_alone : opening) + turn_mark(0);
    for (int turn = 1; turn < turns; ++turn) {
      text += turn % 2 == 1 ? before_reply : turn + 1 < turns ? before_user : before_last_user;
      text += turn_mark(turn);
    }
    return text + ending;
  }
};

class FrameFinder {
 public:
  FrameFinder(const ChatTemplate& format, std::string bos) : format_(format), bos_(std::move(bos)) {
    const std::time_t now = std::time(nullptr);
    localtime_r(&now, &now_);
  }

  /// Nothing if the template refuses such chats, or drops a part of them.
  std::optional<ChatFrame> find(bool has_system) try {
    const std::string alone = render(has_system, 1), longer = render(has_system, 5);
    if (has_system && alone.find(kSystemMark) == std::string::npos) return std::nullopt;
    const std::vector<std::string> ends = gaps_in(alone, 1), gaps = gaps_in(longer, 5);
    if (ends.empty() || gaps.empty()) return std::nullopt;
    const ChatFrame frame{ends[0], gaps[0], gaps[1], gaps[2], gaps[4], ends[1]};
    for (const int turns : {3, 5, 7}) is_exact &= frame.around(turns) == render(has_system, turns);
    return frame;
  } catch (const InputError&) {
    return std::nullopt;
  }

  bool is_exact = true;

 private:
  std::string render(bool has_system, int turns) const {
    Chat chat{.time = now_};
    if (has_system) chat.add("system", kSystemMark);
    for (int turn = 0; turn < turns; ++turn)
      chat.add(turn % 2 == 0 ? "user" : "assistant", turn_mark(turn));
    const std::string text = format_.render(chat).text;
    return text.substr(text.starts_with(bos_) ? bos_.size() : 0);
  }

  /// The text before, between and after the turns' marks; nothing if one is missing.
  static std::vector<std::string> gaps_in(std::string_view text, int turns) {
    std::vector<std::string> gaps;
    for (int turn = 0; turn < turns; ++turn) {
      const size_t at = text.find(turn_mark(turn));
      if (at == std::string_view::npos) return {};
      gaps.emplace_back(text.substr(0, at));
      text.remove_prefix(at + turn_mark(turn).size());
    }
    gaps.emplace_back(text);
    return gaps;
  }

  const ChatTemplate& format_;
  std::string bos_;
  std::tm now_{};
};

/// Go that prints a text, with the system turn at its mark. JSON's strings are Go's too.
std::string go_printing(std::string_view text) {
  const std::string literal = JsonValue(text).dump();
  const std::string joint = R"(" $.System ")";
  return fmt::format("{{{{ print {} }}}}", replaced(literal, kSystemMark, joint));
}

/// Ollama lists system messages among the others, and joins them in `.System`. A tool's message
/// counts as the user's. A reply that opens a chat, as when Ollama has cut its start, is dropped,
/// and one that ends it is continued.
constexpr std::string_view kGoTemplate = R"(
{{- $last := -1 }}
{{- range $i, $_ := .Messages }}{{ if eq .Role "user" "tool" }}{{ $last = $i }}{{ end }}{{ end }}
{{- $previous := "" }}
{{- range $i, $_ := .Messages }}
  {{- if eq .Role "user" "tool" }}
    {{- if eq $previous "user" }}@2{{ end }}
    {{- if and (eq $previous "") (eq $i $last) }}@0
    {{- else if eq $previous "" }}@1
    {{- else if eq $i $last }}@4
    {{- else }}@3
    {{- end }}{{ .Content }}{{ $previous = "user" }}
  {{- else if and (eq .Role "assistant") (ne $previous "") }}
    {{- if ne $previous "user" }}
    {{- else if gt $i $last }}@5
    {{- else }}@2
    {{- end }}{{ .Content }}{{ $previous = "assistant" }}
  {{- end }}
{{- end }}
{{- if eq $previous "user" }}@5{{ end }})";

/// Each @N becomes that member of the frames.
std::string in_go(const ChatFrame& plain, const ChatFrame& with_system) {
  constexpr std::array kParts = {&ChatFrame::opening_alone,    &ChatFrame::opening,
                                 &ChatFrame::before_reply,     &ChatFrame::before_user,
                                 &ChatFrame::before_last_user, &ChatFrame::ending};
  std::string go;
  for (size_t at = 1; at < kGoTemplate.size(); ++at) {
    if (kGoTemplate[at] != '@') {
      go += kGoTemplate[at];
      continue;
    }
    const auto part = kParts.at(kGoTemplate[++at] - '0');
    go += plain.*part == with_system.*part
              ? go_printing(plain.*part)
              : "{{ if $.System }}" + go_printing(with_system.*part) + "{{ else }}" +
                    go_printing(plain.*part) + "{{ end }}";
  }
  return go;
}

/// For a template that has no system turn: its text opens the first message.
ChatFrame with_system_first(ChatFrame frame) {
  for (std::string* opening : {&frame.opening_alone, &frame.opening})
    *opening += fmt::format("{}\n\n", kSystemMark);
  return frame;
}

}  // namespace

std::string go_template(const std::shared_ptr<const Tokenizer>& tokenizer) {
  if (tokenizer->chat_settings().templates.empty()) return std::string(kBarePrompt);
  std::string bos;  // Ollama adds it itself.
  for (const int32_t id : tokenizer->prefix()) bos += tokenizer->bytes_of(id);
  std::optional<ChatTemplate> format;
  std::optional<ChatFrame> plain, with_system;
  try {
    FrameFinder finder(format.emplace(tokenizer), bos);
    plain = finder.find(false);
    with_system = finder.find(true);
    if (!finder.is_exact)
      note(
          "note: in a chat of several turns, Ollama's prompt will differ from the chat template's");
  } catch (const InputError&) {  // It is a template that only llama.cpp may run.
    plain.reset();
  }
  if (plain) return in_go(*plain, with_system.value_or(with_system_first(*plain)));
  note("note: the chat template cannot be written for Ollama; give the Modelfile a TEMPLATE");
  return std::string(kBarePrompt);
}

}  // namespace backspool::gguf
