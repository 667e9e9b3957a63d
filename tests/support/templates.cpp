#include "tests/support/templates.h"

#include "framework/backends/generation_kernels.h"
#include "framework/generation/constraint.h"
#include "framework/io/json_writer.h"

namespace backspool {

ModelSource source_with_template(const fs::path& file) {
  const std::string source = read_file(file);
  std::set<std::string_view> special = {"<s>", "</s>", "<seed:eos>", "<sep>"};
  for (const std::string_view tag : tags_in(source)) {
    const bool has_bar = tag.find('|') != tag.npos || tag.find("｜") != tag.npos;
    if (has_bar && tag.find_first_of("'{+\\") == tag.npos) special.insert(tag);
  }
  JsonValue description = JsonValue::parse(Tokenizer::of_bytes()->files().at("tokenizer.json"));
  JsonValue& added = description["added_tokens"] = JsonValue::array();
  for (const std::string_view text : special)
    added.push_back({{"id", 256 + added.size()}, {"content", text}, {"special", true}});
  TokenizerFiles files;
  files.texts["tokenizer.json"] = description.dump();
  files.texts["tokenizer_config.json"] = R"({"bos_token": "<s>", "eos_token": "</s>"})";
  files.texts["chat_template.jinja"] = source;
  const auto tokenizer = Tokenizer::from(files);
  ModelSource model(DecoderSpec{.vocab_size = tokenizer->size()});
  model.spec.context = 1 << 20;
  model.tokenizer = tokenizer;
  return model;
}

bool masks_allow(const GenerationRequest& request, const ModelSource& source,
                 std::string_view text) {
  const auto matcher = request.constraint->start(request.stop_tokens);
  std::vector<int32_t> mask(kernel::Sample::mask_words(source.spec.vocab_size));
  const auto allows = [&](int32_t token) {
    matcher->fill(mask);
    return kernel::Sample::allows(mask.data(), token);
  };
  return std::ranges::all_of(
             source.tokenizer->encode(text),
             [&](int32_t token) { return allows(token) && matcher->accept(token); }) &&
         allows(request.stop_tokens[0]);
}

ReplyParts parse_in_pieces(const GenerationRequest& request, std::string_view text, size_t piece) {
  ReplyParser parser(request.reply);
  ReplyParts parts;
  while (!text.empty()) {
    size_t length = std::min(piece, text.size());
    while (length < text.size() && (text[length] & 0xc0) == 0x80) ++length;
    parts.append(parser.add(text.substr(0, length), false));
    text.remove_prefix(length);
  }
  parts.append(parser.add("", true));
  return parts;
}

std::string described(const ReplyParts& parts) {
  std::string text = parts.reasoning + "|" + parts.text;
  for (const ParsedCall& call : parts.calls) text += "|" + call.name + call.arguments;
  return text;
}

}  // namespace backspool
