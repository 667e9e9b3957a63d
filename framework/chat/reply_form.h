// How a model writes its reasoning and its tool calls. Its template says so: replies with made-up
// words are rendered, and the markers are what stands between those words.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace backspool {

class ChatTemplate;
class Tokenizer;

/// Calls are `before` NAME `middle` ARGUMENTS, then any number of `between` NAME `middle`
/// ARGUMENTS, and then `after`.
struct CallForm {
  enum class Arguments : uint8_t {
    json,
    quoted,  ///< Like JSON, with bare keys, and strings between two of `quote`.
    tagged,  ///< For each: `key_open` KEY `key_close` VALUE `value_close`. A string is bare.
  };
  /// Where the name and the arguments are members of one JSON object, the markers around that.
  struct Object {
    std::string name_key, arguments_key;
    std::string before, between, after;
  };

  /// The template's spelling comes first, and then any other that its model writes.
  std::vector<std::string> before, middle;
  std::optional<std::string> between;  ///< Nothing if a reply has one call at most.
  std::string after;
  bool is_list = false;  ///< Whether `between` is other than `after` and `before` again.
  std::optional<Object> object;

  Arguments arguments = Arguments::json;
  bool sorts_keys = false;
  std::string quote;
  std::string key_open, value_close;
  std::string key_close, key_close_of_string;  ///< Most templates write the two alike.

  /// The token that ends a reply with calls, if it is not the one that ends others; or else -1.
  int32_t stop_token = -1;

  /// Whether nothing announces a call, which then begins the reply and names a known tool.
  bool is_bare() const;
};

struct ReplyForm {
  ReplyForm(const ChatTemplate& format, const Tokenizer& tokenizer);

  std::string reasoning_open, reasoning_close;  ///< Empty if the model does not reason.
  int64_t reasoning_gap = 0;                    ///< The line ends that follow its close.
  /// What may come before a reply's text. The template's spelling comes first.
  std::vector<std::string> text_open;
  /// Whether a reply is several messages, each on a channel, with `reasoning_close` between them.
  bool has_channels = false;

  bool shows_tools = false;       ///< Whether a prompt has its tools.
  std::optional<CallForm> calls;  ///< Nothing if it writes none that can be read back.
};

}  // namespace backspool
