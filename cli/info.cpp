#include <fmt/ranges.h>

#include "cli/commands.h"
#include "cli/console.h"
#include "framework/io/json_writer.h"
#include "models/families/family.h"
#include "models/shape_config.h"
#include "runs/measuring/describe.h"
#include "runs/training/config.h"

namespace backspool::cli {
namespace {

void print_backend(const BackendStatus& backend, bool json) {
  std::string text =
      !backend.why_unavailable.empty()
          ? fmt::format("{}: unavailable: {}\n", backend.name, backend.why_unavailable)
      : backend.devices.empty() ? backend.name + ": available\n"
                                : "";
  JsonValue devices = JsonValue::array();
  for (const DeviceInfo& device : backend.devices) {
    devices.push_back(
        {{"id", device.id}, {"model", device.model}, {"memory_bytes", device.memory_bytes}});
    text += fmt::format("{}: {}, {}\n", device.id, device.model, format_bytes(device.memory_bytes));
  }
  for (const std::string& card : backend.passed_over) {
    if (!backend.devices.empty()) text += card + "\n";
  }
  print_result(!json ? text
                     : json_line({{"backend", backend.name},
                                  {"available", backend.why_unavailable.empty()},
                                  {"why_unavailable", backend.why_unavailable},
                                  {"devices", devices},
                                  {"passed_over", backend.passed_over}}));
}

void print_footprint(const Footprint& footprint, bool json) {
  JsonValue object;
  std::string text;
  const auto add = [&](const char* key, const auto& value, const std::string& shown = "") {
    object[key] = value;
    text += fmt::format("{:<18} {}\n", key, shown.empty() ? fmt::format("{}", value) : shown);
  };
  const DecoderSpec& spec = footprint.spec;
  const ShapeConfig shape = shape_of(spec);
  add("model", spec.family->name);
  add("parameters", footprint.parameters, format_count(footprint.parameters));
  if (spec.experts() != nullptr)
    add("active_parameters", footprint.active_parameters,
        format_count(footprint.active_parameters));
  add("n_layer", shape.n_layer);
  add("n_head", shape.n_head);
  add("n_kv_head", shape.kv_heads());
  add("head_size", shape.head_size());
  add("n_embd", spec.width);
  add("n_hidden", shape.n_hidden.value_or(0));
  if (const ExpertsSpec* experts = spec.experts()) {
    add("n_expert", experts->count);
    add("n_expert_used", experts->used);
    add("n_expert_hidden", experts->each.hidden);
  }
  add("vocab_size", spec.vocab_size);
  add("context", spec.context);
  add("tie_embeddings", spec.tie_embeddings);
  if (const auto tokens = footprint.tokens_per_update)
    add("tokens_per_update", *tokens, format_count(*tokens));
  if (const auto bytes = footprint.cache_bytes) {
    const double gib = static_cast<double>(*bytes) / (1 << 30);
    add("cache_gib", gib, fmt::format("{:.4g}", gib));
  }
  const double most = static_cast<double>(std::ranges::max(footprint.rank_bytes)) / (1 << 30);
  add("peak_gib", most, fmt::format("{:.4g} {}", most, footprint.purpose));
  std::vector<float> each(footprint.rank_bytes.begin(), footprint.rank_bytes.end());
  for (float& bytes : each) bytes /= 1 << 30;
  if (each.size() > 1) add("rank_gib", decimals(each), fmt::format("{:.2f}", fmt::join(each, " ")));
  print_result(json ? json_line(object) : text);
}

}  // namespace

void info_command(const Invocation& invocation) {
  int64_t ranks = 1;
  Options options;
  options.add("ranks", &ranks, "show the memory of each of this many").between(1, 4096);
  const TrainArguments arguments = invocation.read_train_keys(0, 1, options);
  const std::string name = arguments.operands.empty() ? "" : arguments.operands[0];
  if (!name.empty() || has_value(arguments.overrides, "weights") ||
      training_key_in(arguments.overrides) != nullptr)
    return print_footprint(describe(name, arguments.overrides, ranks), arguments.json);
  for (const BackendStatus& backend : survey_machine()) print_backend(backend, arguments.json);
}

}  // namespace backspool::cli
