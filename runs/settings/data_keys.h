// The keys that every verb that reads data shares.
#pragma once

#include "framework/data/dataset/rules.h"
#include "framework/data/files.h"
#include "runs/settings/options.h"

namespace backspool {

void add_data_options(DataRules& rules, Options& options);
/// Those of the verbs that take conversations.
void add_conversation_options(DataRules& rules, std::string& chat_template, Options& options);

/// The saved keys of a run. One that names no `data_rule` is from when 1 was the only one.
Settings with_data_rule(Settings saved);

/// The `data_rule` of the runs in a sweep's folder, for the rest to follow; nothing if it has none.
Settings data_rule_of_runs_in(const fs::path& folder);

}  // namespace backspool
