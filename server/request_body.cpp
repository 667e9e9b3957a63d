#include "server/request_body.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "framework/core/reporting.h"

namespace backspool::server {
namespace {

/// Fields that do not change the output.
const std::set<std::string_view> kHarmlessFields = {"user",
                                                    "metadata",
                                                    "store",
                                                    "service_tier",
                                                    "safety_identifier",
                                                    "prediction",
                                                    "parallel_tool_calls",
                                                    "cache_prompt",
                                                    "prompt_cache_key",
                                                    "prompt_cache_options",
                                                    "prompt_cache_retention"};

/// Fields that are not supported, with the values at which they ask for nothing.
const std::multimap<std::string_view, std::string_view> kIdleValues = {
    {"suffix", R"("")"},
    {"echo", "false"},
    {"best_of", "1"},
    {"min_tokens", "0"},
    {"use_beam_search", "false"},
    {"continue_final_message", "false"},
    {"add_special_tokens", "false"},
    {"include_stop_str_in_output", "false"},
    {"stop_token_ids", "[]"},
    {"bad_words", "[]"},
    {"length_penalty", "1"},
    {"typical_p", "1"},
    {"priority", "0"},
    {"verbosity", R"("medium")"},
    {"reasoning_effort", R"("none")"},
    {"tools", "[]"},
    {"functions", "[]"},
    {"tool_choice", R"("none")"},
    {"tool_choice", R"("auto")"},
    {"function_call", R"("none")"},
    {"function_call", R"("auto")"},
    {"modalities", R"(["text"])"},
    {"truncation", R"("disabled")"}};

}  // namespace

HttpError unsupported_field(std::string_view field) {
  return {400, fmt::format("the field {} is not supported here; leave it out", excerpt(field)),
          std::string(field.substr(0, 100)), "unsupported_parameter"};
}

RequestBody::RequestBody(std::string_view text)
    : text_(text), json_(Json::parse(text, "the request")) {
  if (!json_.is_object()) refuse("the request must be a JSON object");
}

const jinja::Value& RequestBody::ordered() {
  if (ordered_.is_null()) ordered_ = jinja::Value::from_json(text_);
  return ordered_;
}

void RequestBody::refuse_the_rest() const {
  for (const auto& [field, value] : json_.members()) {
    if (!value || known_.contains(field) || kHarmlessFields.contains(field)) continue;
    const auto [first, end] = kIdleValues.equal_range(field);
    const auto is_given = [&given = value](const auto& idle) {
      return nlohmann::json::parse(idle.second) == nlohmann::json::parse(given.dump());
    };
    if (std::any_of(first, end, is_given)) continue;
    throw unsupported_field(field);
  }
}

}  // namespace backspool::server
