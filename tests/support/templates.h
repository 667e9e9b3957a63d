// Models that are nothing but a chat template and a tokenizer of bytes.
#pragma once

#include "runs/generating/sampling.h"

namespace backspool {

/// Every tag of the template that has a bar, such as `<|end|>`, is a special token.
ModelSource source_with_template(const fs::path& file);

/// Whether each mask allows the text's next token, and the last one the stop token.
bool masks_allow(const GenerationRequest& request, const ModelSource& source,
                 std::string_view text);

/// `piece` is about how many bytes the parser gets at a time.
ReplyParts parse_in_pieces(const GenerationRequest& request, std::string_view text, size_t piece);
/// With no ids.
std::string described(const ReplyParts& parts);

}  // namespace backspool
