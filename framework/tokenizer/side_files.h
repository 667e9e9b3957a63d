// What tokenizer_config.json, special_tokens_map.json and added_tokens.json change about a
// tokenizer.json. The rules are those of transformers 5's AutoTokenizer.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "framework/io/json.h"
#include "framework/tokenizer/added_tokens.h"

namespace backspool {

constexpr std::string_view kQwen2Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

/// The class that transformers takes for a family of models, where the files name none.
struct TokenizerClass {
  std::string_view name;    ///< Empty for the one that takes a tokenizer.json as it is.
  bool is_imposed = false;  ///< It trusts no other name.
};

/// A tokenizer's files, read but not yet understood.
struct TokenizerFiles {
  /// From a tokenizer.json or a folder. A folder without a tokenizer gives no texts. `class_of` is
  /// asked about the config.json beside them.
  static TokenizerFiles read(const fs::path& path,
                             TokenizerClass (*class_of)(const Json& config) = nullptr);

  std::map<std::string, std::string> texts;  ///< By name.
  std::string place;                         ///< What messages call the tokenizer.
  Json model;                                ///< The config.json beside them.
  TokenizerClass usual_class;
};

/// An added token as a file describes it. Its id is -1 where the file gives none.
struct ListedToken {
  AddedToken token;
  bool is_normalized = false, is_special = false;
  bool is_invented = false;  ///< A default of the class, which the vocabulary lacks.

  /// From a text or from an object with `content`. `is_special` holds where that does not say.
  static ListedToken from(const Json& value, bool is_special);
};

/// What a tokenizer's files say about conversations.
struct ChatSettings {
  std::map<std::string, std::string> templates;  ///< Jinja, by name. The usual one is "default".
  std::map<std::string, std::string> tokens;     ///< Their variables, such as "bos_token".
};

/// The name of the class that transformers would use, without its `Fast`.
std::string tokenizer_class(const Json& config, const TokenizerFiles& files);

class SideFiles {
 public:
  SideFiles(const TokenizerFiles& files, const Json& description);

  /// The description's, or those that the tokenizer's class puts in their place.
  Json normalizer, pre_tokenizer, decoder;

  /// By id. Their flags replace those in tokenizer.json.
  std::vector<ListedToken> listed_tokens() const;
  /// BOS, EOS, padding and the like, which are added where they are missing.
  std::vector<ListedToken> special_tokens() const;
  /// The text of such as "eos_token"; empty if no file gives it.
  std::string name_of(const std::string& role) const;
  bool splits_special_tokens() const;
  /// `names` are the tokens that were found for roles that no file fills.
  ChatSettings chat_settings(const std::map<std::string, std::string>& names) const;
  /// Notes the settings that have no effect, given whether the template adds BOS and EOS.
  void note_ignored(bool adds_bos, bool adds_eos) const;

  /// A tokenizer_config.json that means the same beside any model, and has these `names` by role.
  /// With `keeps_class`, the ids depend on the class's defaults, so only the class is added.
  std::string portable_config(const std::map<std::string, std::string>& names,
                              bool keeps_class) const;

 private:
  Json parsed(const char* name) const;
  void refuse_unsupported() const;
  void apply_class();
  /// The value of a key, from the file that decides it.
  Json setting(std::string_view key) const;

  const TokenizerFiles& files_;
  Json description_, config_, specials_;
  std::string class_;
};

}  // namespace backspool
