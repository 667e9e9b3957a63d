#include "runs/loading/named_template.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "framework/chat/chat_template.h"
#include "framework/io/text.h"
#include "runs/loading/model_source.h"

namespace backspool {
namespace {

constexpr const char* kChatMl =
    R"({% for message in messages %})"
    R"({{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }})"
    R"({% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %})";

struct NamedTemplate {
  ChatSettings settings;
  std::vector<ListedToken> tokens;  ///< The added tokens that it writes.
};

bool names_template_file(const std::string& name) {
  constexpr std::array kEndings = {".jinja", ".jinja2", ".j2", ".txt", ".tmpl"};
  const fs::path path = expand_home(name);
  if (is_present(path)) return !fs::is_directory(path);
  return !is_hub_name(name) || std::ranges::count(kEndings, lowered(path.extension().string())) > 0;
}

NamedTemplate borrowed_from(const std::string& model) {
  const auto source = find_tokenizer(model);
  NamedTemplate found{source->chat_settings()};
  if (found.settings.templates.empty())
    refuse("chat_template is the model {}, which has none; name a chat model, or chatml", model);
  const ChatTemplate format(source);
  std::erase_if(found.settings.tokens,
                [&](const auto& role) { return !format.mentions(role.first); });
  for (const ListedToken& listed : source->added_tokens()) {
    const std::string& text = listed.token.text;
    if (!trimmed(text).empty() &&
        (format.mentions(text) || format.habits().turns.find(text) != std::string::npos))
      found.tokens.push_back(listed);
  }
  std::ranges::sort(found.tokens, {}, [](const ListedToken& listed) { return listed.token.id; });
  return found;
}

NamedTemplate template_named(const std::string& name) {
  if (name == "none") return {};
  if (name.find("{{") != std::string::npos || name.find("{%") != std::string::npos)
    refuse("chat_template is the name of a file; save the template to one");
  if (name == "chatml" && !fs::is_regular_file(status_of(name))) {
    return {{{{"default", kChatMl}}},
            {{.token = {"<|im_start|>"}, .is_special = true},
             {.token = {"<|im_end|>"}, .is_special = true}}};
  }
  if (!names_template_file(name)) return borrowed_from(name);
  const std::string source = read_json_text(expand_home(name));
  if (trimmed(source).empty())
    refuse("{} is empty; for no template, set chat_template to none", name);
  const jinja::Template checked(source, name);
  return {{{{"default", source}}}};
}

/// A tokenizer.json with `wanted` after all the tokens that there are, those of side files
/// included.
std::string description_with(const Tokenizer& tokenizer, std::vector<ListedToken> wanted) {
  const std::string& own = tokenizer.files().at("tokenizer.json");
  std::erase_if(wanted, [&](const ListedToken& listed) {
    return tokenizer.added_token(listed.token.text) >= 0;
  });
  if (wanted.empty()) return own;
  nlohmann::json description = nlohmann::json::parse(own);
  const nlohmann::json& vocab = description["model"]["vocab"];
  auto next = static_cast<int32_t>(tokenizer.size());
  std::vector<ListedToken> all = tokenizer.added_tokens();
  for (ListedToken& listed : wanted) {
    const std::string& text = listed.token.text;
    listed.token.id = vocab.contains(text) ? vocab[text].get<int32_t>() : next++;
    all.push_back(listed);
  }
  std::ranges::sort(all, {}, [](const ListedToken& listed) { return listed.token.id; });
  nlohmann::json& entries = description["added_tokens"] = nlohmann::json::array();
  for (const ListedToken& listed : all) {
    entries.push_back({{"id", listed.token.id},
                       {"content", listed.token.text},
                       {"single_word", listed.token.single_word},
                       {"lstrip", listed.token.strips_left},
                       {"rstrip", listed.token.strips_right},
                       {"normalized", listed.is_normalized},
                       {"special", listed.is_special}});
  }
  return description.dump() + "\n";
}

}  // namespace

std::shared_ptr<const Tokenizer> with_chat_template(std::shared_ptr<const Tokenizer> tokenizer,
                                                    const std::string& name, bool adds_tokens) {
  if (name.empty()) return tokenizer;
  if (!tokenizer) refuse("chat_template needs a model with a tokenizer");
  NamedTemplate named = template_named(name);
  TokenizerFiles files{.texts = tokenizer->files(), .place = "the tokenizer"};
  nlohmann::json config = nlohmann::json::parse(files.texts.at("tokenizer_config.json"));
  if (config.is_object()) config.erase("chat_template");
  files.texts.erase("chat_template.jinja");
  for (const auto& [kind, source] : named.settings.templates) {
    if (kind == "default" && named.settings.templates.size() == 1) {
      files.texts["chat_template.jinja"] = source;
    } else {
      config["chat_template"].push_back({{"name", kind}, {"template", source}});
    }
  }
  // A variable such as eos_token means the tokenizer's own, where it has one.
  for (const auto& [role, text] : named.settings.tokens) {
    if (tokenizer->chat_settings().tokens.contains(role)) {
      std::erase_if(named.tokens, [&, &lent = text](const ListedToken& listed) {
        return listed.token.text == lent &&
               std::ranges::none_of(named.settings.templates, [&](const auto& one) {
                 return one.second.find(lent) != std::string::npos;
               });
      });
    } else if (adds_tokens) {
      config[role] = text;
    }
  }
  files.texts["tokenizer_config.json"] = config.dump(2) + "\n";
  if (adds_tokens) files.texts["tokenizer.json"] = description_with(*tokenizer, named.tokens);
  return Tokenizer::from(files);
}

}  // namespace backspool
