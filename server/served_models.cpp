#include "server/served_models.h"

#include <fmt/ranges.h>

#include "framework/core/reporting.h"
#include "server/http.h"

namespace backspool::server {

ServedModels::ServedModels(const LoadedModel& model, const std::vector<std::string>& names,
                           const SampleOptions& defaults, int64_t context, int64_t most_samples) {
  for (size_t i = 0; i < names.size(); ++i) {
    const ModelSource& source = i == 0 ? model.source : model.adapters[i - 1];
    readers_.emplace_back(source, names[i], defaults, context, most_samples);
  }
}

int32_t ServedModels::named(const std::string& name) const {
  std::vector<std::string_view> names;
  for (const ApiReader& reader : readers_) {
    if (reader.model_name() == name) return static_cast<int32_t>(names.size());
    names.emplace_back(reader.model_name());
  }
  throw HttpError(404,
                  fmt::format("there is no model {}; this server has {}", excerpt(name),
                              fmt::join(names, ", ")),
                  "model", "model_not_found");
}

int32_t ServedModels::chosen_by(std::string_view body) const {
  if (readers_.size() == 1) return 0;
  const Json request = Json::parse(body, "the request");
  // The reader says what is wrong with any other.
  if (!request.is_object() || !request["model"].is_string()) return 0;
  return named(request["model"].string());
}

}  // namespace backspool::server
