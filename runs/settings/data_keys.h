// The keys that every verb that reads data shares.
#pragma once

#include "framework/data/rules.h"
#include "runs/settings/options.h"

namespace backspool {

void add_data_options(DataRules& rules, Options& options);
/// Those of the verbs that take conversations.
void add_conversation_options(DataRules& rules, std::string& chat_template, Options& options);

}  // namespace backspool
