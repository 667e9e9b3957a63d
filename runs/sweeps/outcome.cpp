#include "runs/sweeps/outcome.h"

#include "framework/io/json.h"
#include "framework/io/json_writer.h"

namespace backspool {

Outcome Outcome::read(const fs::path& run_dir) {
  const Json json = Json::read_if_present(run_dir / kFile);
  Outcome outcome{json["status"].string(""), json["message"].string(""), json["device"].string(""),
                  json["tokens_per_s"].number(RunState::kNone),
                  json["seconds"].number(RunState::kNone)};
  for (const Json& sample : json["samples"].items()) outcome.samples.push_back(sample.string());
  outcome.data_fingerprint = json["data_fingerprint"].string("");
  outcome.model_fingerprint = json["model_fingerprint"].string("");
  outcome.sampling_fingerprint = json["sampling_fingerprint"].string("");
  outcome.extended_from = json["extended_from"].integer(0, INT64_MAX, 0);
  outcome.drawn_tokens = json["drawn_tokens"].integer(0, INT64_MAX, 0);
  return outcome;
}

void Outcome::write(const fs::path& run_dir) const {
  write_file(run_dir / kFile, json_file({{"status", status},
                                         {"message", message},
                                         {"device", device},
                                         {"tokens_per_s", tokens_per_s},
                                         {"seconds", seconds},
                                         {"samples", samples},
                                         {"data_fingerprint", data_fingerprint},
                                         {"model_fingerprint", model_fingerprint},
                                         {"sampling_fingerprint", sampling_fingerprint},
                                         {"extended_from", extended_from},
                                         {"drawn_tokens", drawn_tokens}}));
}

}  // namespace backspool
