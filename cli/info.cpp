#include <fmt/ranges.h>

#include "cli/commands.h"
#include "cli/common/config_file.h"
#include "cli/training/memory.h"
#include "cli/training/plan.h"
#include "framework/backends/devices.h"
#include "framework/backends/dry_run.h"
#include "framework/core/console.h"
#include "framework/distributed/world.h"
#include "framework/engine/generator.h"
#include "models/decoder.h"
#include "offload/fpga/cards.h"

namespace backspool::cli {
namespace {

constexpr int64_t kUsualContext = 2048;

/// The plug-ins that are not devices, each with why it cannot be used here.
std::vector<BackendStatus> survey_plugins() {
  std::vector<BackendStatus> all = {{"mpi"}, {"nccl"}};
  for (BackendStatus& plugin : all) {
    try {
      open_plugin(plugin.name);
    } catch (const Error& error) {
      plugin.why_unavailable = error.what();
    }
  }
  all.push_back({"xrt", {}, offload::why_no_cards()});
  return all;
}

void print_backends(bool json) {
  std::vector<BackendStatus> all = survey_backends();
  std::ranges::copy(survey_plugins(), std::back_inserter(all));
  for (const BackendStatus& backend : all) {
    std::vector<JsonObject> devices;
    std::string text =
        !backend.why_unavailable.empty()
            ? fmt::format("{}: unavailable: {}\n", backend.name, backend.why_unavailable)
        : backend.devices.empty() ? backend.name + ": available\n"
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
                             .add("available", backend.why_unavailable.empty())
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
  void add_memory(int ranks, const std::function<int64_t(const Group&)>& bytes_of,
                  std::string_view condition) {
    std::vector<double> each(ranks);
    for (int rank = 0; rank < ranks; ++rank)
      each[rank] = static_cast<double>(bytes_of(Group::imagined(ranks, rank))) / (1 << 30);
    const double most = std::ranges::max(each);
    add("peak_gib", most, fmt::format("{:.4g} {}", most, condition));
    if (ranks > 1)
      add("rank_gib", std::vector<float>(each.begin(), each.end()),
          fmt::format("{:.2f}", fmt::join(each, " ")));
  }

  JsonObject object;
  std::string text;
};

int ranks_of(const Runtime& runtime, int64_t asked) {
  const int64_t least = runtime.tensor_parallel.value_or(1) * runtime.pipeline_parallel.value_or(1);
  return static_cast<int>(asked > 1 ? asked : placement().size > 1 ? placement().size : least);
}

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
                       int64_t tokens, const Mesh& mesh) {
  DryRun stand_in(device);
  const auto model = make_decoder(spec, mesh);
  model->store().allocate(stand_in, precision, ParameterStore::Use::inference);
  Generator(*model, {.prompt = std::vector<int32_t>(tokens), .max_new_tokens = 1}).run();
  return stand_in.peak_bytes();
}

void check_apply_to_sampling(const Settings& overrides) {
  Runtime runtime;
  Options options;
  runtime.add_options(options);
  for (const Setting& setting : overrides) {
    if (setting.key == "block_size" || options.find(setting.key) != nullptr) continue;
    refuse("{} is a key of training; give info a config that has this model as init_from",
           setting.key);
  }
}

Facts describe_model(const std::string& name, const Settings& overrides, int64_t ranks) {
  const TrainConfig config = TrainConfig::from(layered(name, {{"out_dir", {"."}}}, overrides));
  check_apply_to_sampling(overrides);
  const ModelSource source(name, ModelPart::config);
  const DeviceInfo& device = config.runtime.find().info();
  const Json file = Json::read(source.folder / "config.json");
  const DType stored = dtype_named(file["dtype"].string(file["torch_dtype"].string("float32")));
  const Precision precision =
      Precision::choose(device, config.runtime.arithmetic(device, true), stored);
  const int64_t tokens = std::min(config.block_size.value_or(kUsualContext), source.spec.context);
  Facts facts = shape_of(source.spec);
  const auto bytes_of = [&](const Group& world) {
    return sampling_bytes(source.spec, device, precision, tokens,
                          config.runtime.inference_mesh(source.spec, world));
  };
  facts.add_memory(ranks_of(config.runtime, ranks), bytes_of,
                   fmt::format("to sample {} tokens on {}, with {} weights", tokens, device.id,
                               name_of(precision.matrices)));
  return facts;
}

Facts describe_run(const fs::path& file, const Settings& overrides, int64_t ranks) {
  DataLoader loader;
  const Plan plan = plan_model(layered(file, read_config_file(file).settings, overrides), loader,
                               ModelPart::config);
  const DeviceInfo& device = plan.config.runtime.find().info();
  Facts facts = shape_of(plan.model.spec);
  facts.add("tokens_per_update", plan.config.batching().tokens(),
            format_count(plan.config.batching().tokens()));
  const auto bytes_of = [&](const Group& world) {
    return training_bytes(plan.config, plan.model.spec, device, world.size(), world.rank());
  };
  facts.add_memory(
      ranks_of(plan.config.runtime, ranks), bytes_of,
      fmt::format("to train on {}, which has {}", device.id, format_bytes(device.memory_bytes)));
  return facts;
}

}  // namespace

void info_command(const Invocation& invocation) {
  int64_t ranks = 1;
  const TrainArguments arguments = invocation.read_train_keys(
      0, 1, {Option{"ranks", &ranks, "show the memory of each of this many"}.between(1, 4096)});
  if (arguments.operands.empty()) return print_backends(arguments.json);
  const std::string& name = arguments.operands[0];
  const fs::path path = expand_home(name);
  const bool is_config =
      path.extension() == ".yaml" || path.extension() == ".yml" || path.extension() == ".py";
  const Facts facts = is_config ? describe_run(path, arguments.overrides, ranks)
                                : describe_model(name, arguments.overrides, ranks);
  print_result(arguments.json ? facts.object.line() : facts.text);
}

}  // namespace backspool::cli
