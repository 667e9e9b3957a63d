// What `chat_template` names: a Jinja file, `chatml`, a model to borrow from, or `none`.
#pragma once

#include <memory>
#include <string>

#include "framework/tokenizer/tokenizer.h"

namespace backspool {

/// With that in place of its templates. An empty name changes nothing. With `adds_tokens`, it gains
/// those of the template's added tokens that it lacks, for which the model may need more rows.
std::shared_ptr<const Tokenizer> with_chat_template(std::shared_ptr<const Tokenizer> tokenizer,
                                                    const std::string& name,
                                                    bool adds_tokens = false);

}  // namespace backspool
