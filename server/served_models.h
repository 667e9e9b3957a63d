// The models that a request may name: the one given to -m, and the adapters beside it.
#pragma once

#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "server/api_request.h"

namespace backspool::server {

/// Each reads requests with its own tokenizer, chat template and defaults. Any thread may use it.
class ServedModels {
 public:
  /// `names` are those of the model and then of its adapters. The rest is as for `ApiReader`.
  ServedModels(const LoadedModel& model, const std::vector<std::string>& names,
               const SampleOptions& defaults, int64_t context, int64_t most_samples);

  /// Each one's place is its `GenerationRequest::adapter`.
  const std::deque<ApiReader>& readers() const { return readers_; }
  /// Refuses an unknown name.
  int32_t named(const std::string& name) const;
  /// The one that a request's body names, or else the first.
  int32_t chosen_by(std::string_view body) const;

 private:
  std::deque<ApiReader> readers_;
};

}  // namespace backspool::server
