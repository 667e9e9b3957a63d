#include "cli/commands.h"
#include "cli/common/config_file.h"
#include "cli/training/learner.h"
#include "cli/training/plan.h"
#include "framework/backends/devices.h"
#include "framework/backends/dry_run.h"
#include "framework/core/console.h"
#include "framework/engine/generator.h"
#include "models/decoder.h"

namespace backspool::cli {
namespace {

constexpr int64_t kUsualContext = 2048;

void print_backends(bool json) {
  for (const BackendStatus& backend : survey_backends()) {
    std::vector<JsonObject> devices;
    std::string text = backend.devices.empty() ? fmt::format("{}: unavailable: {}\n", backend.name,
                                                             backend.why_unavailable)
                                               : "";
    for (const DeviceInfo& device : backend.devices) {
      devices.push_back(JsonObject()
                            .add("id", device.id)
                            .add("model", device.model)
                            .add("memory_bytes", device.memory_bytes));
      text +=
          fmt::format("{}: {}, {}\n", device.id, device.model, format_bytes(device.memory_bytes));
    }
    print_result(!json ? text
                       : JsonObject()
                             .add("backend", backend.name)
                             .add("available", !devices.empty())
                             .add("why_unavailable", backend.why_unavailable)
                             .add("devices", devices)
                             .line());
  }
}

/// Facts, as aligned lines and as a JSON object.
struct Facts {
  template <class T>
  void add(std::string_view key, const T& value, const std::string& shown = "") {
    object.add(key, value);
    text += fmt::format("{:<18} {}\n", key, shown.empty() ? fmt::format("{}", value) : shown);
  }
  void add_memory(std::string_view key, int64_t bytes, std::string_view condition) {
    add(key, static_cast<double>(bytes) / (1 << 30),
        fmt::format("{} {}", format_bytes(bytes), condition));
  }

  JsonObject object;
  std::string text;
};

Facts shape_of(const DecoderSpec& spec) {
  const int64_t parameters = make_decoder(spec)->store().count();
  Facts facts;
  facts.add("model", spec.family);
  facts.add("parameters", parameters, format_count(parameters));
  facts.add("n_layer", spec.layers);
  facts.add("n_head", spec.attention.heads);
  facts.add("n_kv_head", spec.attention.kv_heads);
  facts.add("head_size", spec.attention.head_size);
  facts.add("n_embd", spec.width);
  facts.add("n_hidden", spec.hidden);
  facts.add("vocab_size", spec.vocab_size);
  facts.add("context", spec.context);
  facts.add("tie_embeddings", spec.tie_embeddings);
  return facts;
}

int64_t sampling_bytes(const DecoderSpec& spec, const DeviceInfo& device, Precision precision,
                       int64_t tokens) {
  DryRun stand_in(device);
  const auto model = make_decoder(spec);
  model->store().allocate(stand_in, precision, ParameterStore::Use::inference);
  Generator(*model, {.prompt = std::vector<int32_t>(tokens), .max_new_tokens = 1}).run();
  return stand_in.peak_bytes();
}

Facts describe_model(const std::string& name, const Settings& overrides) {
  const ModelSource source(name, ModelPart::config);
  const TrainConfig config = TrainConfig::from(layered(name, {{"out_dir", {"."}}}, overrides));
  const DeviceInfo& device = config.runtime.find().info();
  const Json file = Json::read(source.folder / "config.json");
  const DType stored = dtype_named(file["dtype"].string(file["torch_dtype"].string("float32")));
  const Precision precision =
      Precision::choose(device, config.runtime.arithmetic(device, true), stored);
  const int64_t tokens = std::min(config.block_size.value_or(kUsualContext), source.spec.context);
  Facts facts = shape_of(source.spec);
  facts.add_memory("peak_gib", sampling_bytes(source.spec, device, precision, tokens),
                   fmt::format("to sample {} tokens on {}, with {} weights", tokens, device.id,
                               name_of(precision.matrices)));
  return facts;
}

Facts describe_run(const fs::path& file, const Settings& overrides) {
  DataLoader loader;
  const Plan plan = plan_model(layered(file, read_config_file(file).settings, overrides), loader,
                               ModelPart::config);
  const DeviceInfo& device = plan.config.runtime.find().info();
  Facts facts = shape_of(plan.model.spec);
  facts.add("tokens_per_update", plan.config.batching().tokens(),
            format_count(plan.config.batching().tokens()));
  facts.add_memory(
      "peak_gib", training_bytes(plan.config, plan.model.spec, device),
      fmt::format("to train on {}, which has {}", device.id, format_bytes(device.memory_bytes)));
  return facts;
}

}  // namespace

void info_command(const Invocation& invocation) {
  const TrainArguments arguments = invocation.read_train_keys(0, 1);
  if (arguments.operands.empty()) return print_backends(arguments.json);
  const std::string& name = arguments.operands[0];
  const fs::path path = expand_home(name);
  const bool is_config =
      path.extension() == ".yaml" || path.extension() == ".yml" || path.extension() == ".py";
  const Facts facts = is_config ? describe_run(path, arguments.overrides)
                                : describe_model(name, arguments.overrides);
  print_result(arguments.json ? facts.object.line() : facts.text);
}

}  // namespace backspool::cli
