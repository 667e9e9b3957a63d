#include "cli/sweeps/outcome.h"

#include "framework/data/json.h"

namespace backspool::cli {

Outcome Outcome::read(const fs::path& run_dir) {
  const Json json = Json::read_if_present(run_dir / kFile);
  Outcome outcome{json["status"].string(""), json["message"].string(""), json["device"].string(""),
                  json["tokens_per_s"].number(RunState::kNone),
                  json["seconds"].number(RunState::kNone)};
  for (const Json& sample : json["samples"].items()) outcome.samples.push_back(sample.string());
  outcome.data_fingerprint = json["data_fingerprint"].string("");
  outcome.sampling_fingerprint = json["sampling_fingerprint"].string("");
  return outcome;
}

void Outcome::write(const fs::path& run_dir) const {
  write_file(run_dir / kFile, JsonObject()
                                  .add("status", status)
                                  .add("message", message)
                                  .add("device", device)
                                  .add("tokens_per_s", tokens_per_s)
                                  .add("seconds", seconds)
                                  .add("samples", samples)
                                  .add("data_fingerprint", data_fingerprint)
                                  .add("sampling_fingerprint", sampling_fingerprint)
                                  .file());
}

}  // namespace backspool::cli
