#include "runs/loading/run_state.h"

#include <algorithm>

#include "framework/io/json.h"
#include "framework/io/json_writer.h"
#include "runs/loading/public_paths.h"

namespace backspool {

RunState RunState::read(const fs::path& checkpoint) {
  const Json json = Json::read(checkpoint / kFile);
  RunState state{json["step"].integer(0, INT64_MAX),
                 json["best_val_loss"].number(kNone),
                 json["seconds"].number(),
                 json["step_seconds"].number(),
                 json["log_bytes"].integer(0, INT64_MAX),
                 json["metrics_bytes"].integer(0, INT64_MAX),
                 json["data_fingerprint"].string()};
  state.base_fingerprint = json["base_fingerprint"].string("");
  state.first_weights = json["first_weights"].string("");
  state.frozen_weights = json["frozen_weights"].string("");
  state.rollouts_bytes = json["rollouts_bytes"].integer(0, INT64_MAX, 0);
  state.owes_evaluation = json["owes_evaluation"].boolean(false);
  state.best_rows = json["best_rows"].integer(0, INT64_MAX, 0);
  state.hub_model = json["hub_model"].string("");
  for (const auto& [key, values] : json["config"].members()) {
    Setting& setting = state.config.emplace_back(
        Setting{std::string(key), {}, (checkpoint / kFile).string() + ": "});
    for (const Json& value : values.items()) setting.values.push_back(value.string());
  }
  // The rule was a key before it was a part of the fingerprint.
  if (json["config"]["data_rule"].dump() == R"(["1"])") state.data_fingerprint.insert(0, "1:");
  restore_paths(state.config, checkpoint);
  follow_own_datasets(state.config, checkpoint);
  return state;
}

std::string RunState::value_of(std::string_view key) const {
  const auto setting = std::ranges::find(config, key, &Setting::key);
  return setting == config.end() || setting->values.empty() ? "" : setting->values[0];
}

void RunState::write(const fs::path& checkpoint) const {
  JsonValue settings = JsonValue::object();
  for (const Setting& setting : config) settings[setting.key] = setting.values;
  write_file(checkpoint / kFile, json_file({{"step", step},
                                            {"best_val_loss", best_val_loss},
                                            {"best_rows", best_rows},
                                            {"seconds", seconds},
                                            {"step_seconds", step_seconds},
                                            {"log_bytes", log_bytes},
                                            {"metrics_bytes", metrics_bytes},
                                            {"data_fingerprint", data_fingerprint},
                                            {"base_fingerprint", base_fingerprint},
                                            {"hub_model", hub_model},
                                            {"first_weights", first_weights},
                                            {"frozen_weights", frozen_weights},
                                            {"rollouts_bytes", rollouts_bytes},
                                            {"owes_evaluation", owes_evaluation},
                                            {"config", settings}}));
}

}  // namespace backspool
