// backspool._core: the verbs of backspool.h. The package around it gives them their Python forms.
#include "python/call.h"
// That comes first, since it has the caster for strings.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "backspool.h"
#include "runs/evaluation/evaluation.h"
#include "runs/exporting/export_options.h"
#include "runs/generating/sampling.h"
#include "runs/settings/config_file.h"
#include "runs/settings/help.h"
#include "runs/sweeps/results.h"
#include "runs/training/config.h"

namespace backspool::python {
namespace {

using Ids = std::vector<int32_t>;
using HeldModel = Held<Model>;
using HeldStream = Held<CompletionStream>;
using GivenPrompt = std::variant<std::string, JsonChat, Ids>;

Prompt prompt_from(const GivenPrompt& given) {
  return std::visit([](const auto& prompt) { return Prompt(prompt); }, given);
}

nb::list samples_of(const Completions& result) {
  nb::list samples;
  for (const Completion& s : result.samples) {
    nb::list calls;
    for (const ToolCall& call : s.tool_calls)
      calls.append(nb::make_tuple(call.id, call.name, call.arguments));
    samples.append(nb::make_tuple(s.text, s.ids, s.logprobs, s.finish_reason, result.prompt_ids,
                                  static_cast<int64_t>(result.seed), s.reasoning, calls));
  }
  return samples;
}

nb::dict dict_of(const Scores& scores) {
  nb::dict all;
  for (const auto& [name, value, is_count] : scores.all)
    all[name.c_str()] = is_count ? nb::cast(static_cast<int64_t>(value)) : nb::cast(value);
  return all;
}

std::string keywords_of(const std::string& verb, bool as_json) {
  TrainConfig config;
  SampleOptions sampling;
  EvalOptions scoring;
  ExportOptions exporting;
  Runtime runtime;
  Options options = verb == "train" ? config.options() : Options();
  if (verb == "generate") sampling.add_request_options(options);
  if (verb == "evaluate") scoring.add_options(options);
  if (verb == "export") exporting.add_options(options);
  if (verb == "load" || verb == "evaluate") runtime.add_options(options);
  if (verb == "load") sampling.add_sampling_options(options);
  return as_json ? help_as_json(options) : help_for(options, Spelling::keywords);
}

/// Of a run or a sweep, before its other keys are known.
nb::bytes out_dir_of(const std::string& file, const Keywords& keywords) {
  const Settings from_file =
      file.empty() ? Settings() : read_config_file(expand_home(file)).settings;
  Settings all = layered(file.empty() ? "run" : file, from_file, settings_from(keywords));
  std::erase_if(all, [](const Setting& s) { return canonical_key(s.key) != "out_dir"; });
  TrainConfig config;
  config.options().apply(all);
  return nb::bytes(expand_home(config.out_dir).c_str());
}

nb::list generate_for(const HeldModel& model, const std::vector<GivenPrompt>& given,
                      const Keywords& keywords, nb::handle listener) {
  std::vector<Prompt> prompts;
  std::ranges::transform(given, std::back_inserter(prompts), prompt_from);
  nb::list samples;
  for (const Completions& result :
       call(listener, [&] { return model->generate_all(prompts, settings_from(keywords)); }))
    samples.extend(samples_of(result));
  return samples;
}

nb::ndarray<nb::numpy, float> logits_for(const HeldModel& model, const Ids& ids,
                                         nb::handle listener) {
  using Floats = std::vector<float>;
  auto* values = new Floats(call(listener, [&] { return model->logits(ids); }));
  const nb::capsule owner(values, [](void* p) noexcept { delete static_cast<Floats*>(p); });
  return {values->data(), {ids.size(), static_cast<size_t>(model->vocab_size())}, owner};
}

/// The result is held from the start, since the call may still raise after it is made.
template <class Work>
auto hold(nb::handle listener, const Work& work) {
  return call(listener, [&] { return Held(work()); });
}

void bind_models(nb::module_& module) {
  nb::class_<JsonChat>(module, "JsonChat").def(nb::init<std::string>());
  nb::class_<HeldStream>(module, "Stream")
      .def("next",
           [](const HeldStream& stream, nb::handle listener) {
             return call(listener, [&] { return stream->next(); });
           })
      .def("samples", [](const HeldStream& stream) { return samples_of(stream->result()); });
  nb::class_<HeldModel>(module, "Model")
      .def("vocab_size", [](const HeldModel& model) { return model->vocab_size(); })
      .def("context_length", [](const HeldModel& model) { return model->context_length(); })
      .def("encode",
           [](const HeldModel& model, const std::string& text, bool add_special,
              nb::handle listener) {
             return call(listener, [&] { return model->encode(text, add_special); });
           })
      .def("decode", [](const HeldModel& model, const Ids& ids) { return model->decode(ids); })
      .def("generate", generate_for)
      .def("stream",
           [](const HeldModel& model, const GivenPrompt& prompt, const Keywords& keywords,
              nb::handle listener) {
             return hold(listener, [&] {
               return model->stream(prompt_from(prompt), settings_from(keywords));
             });
           })
      .def("logits", logits_for)
      .def("export",
           [](const HeldModel& model, const std::string& out, const Keywords& keywords,
              nb::handle listener) {
             run_for(listener, [&] { export_model(*model, out, settings_from(keywords)); });
           })
      .def("evaluate", [](const HeldModel& model, const Keywords& keywords, nb::handle listener) {
        return dict_of(call(listener, [&] { return evaluate(*model, settings_from(keywords)); }));
      });
  module.def("load", [](const std::string& name, const Keywords& keywords, nb::handle listener) {
    return hold(listener, [&] { return load(name, settings_from(keywords)); });
  });
}

void bind_jobs(nb::module_& module) {
  module.def("out_dir_of", out_dir_of);
  module.def("train", [](const std::string& file, const Keywords& keywords, nb::handle listener) {
    const FinishedRun run = call(listener, [&] {
      const Settings settings = settings_from(keywords);
      return train(file.empty() ? settings : read_config(file, settings));
    });
    return nb::make_tuple(nb::bytes(run.out_dir.c_str()), run.step, run.best_val_loss, run.seconds);
  });
  module.def("sweep", [](const std::string& file, const Keywords& keywords, nb::handle listener) {
    return call(listener, [&] { return results_table(sweep(file, settings_from(keywords))); });
  });
  module.def(
      "evaluate", [](const std::string& name, const Keywords& keywords, nb::handle listener) {
        return dict_of(call(listener, [&] { return evaluate(name, settings_from(keywords)); }));
      });
  module.def("export", [](const std::string& name, const std::string& out, const Keywords& keywords,
                          nb::handle listener) {
    run_for(listener, [&] { export_model(name, out, settings_from(keywords)); });
  });
}

}  // namespace
}  // namespace backspool::python

NB_MODULE(_core, module) {
  using namespace backspool::python;
  nb::set_leak_warnings(false);  // A notebook or a traceback may keep a model to the end.
  translate_errors();
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(end_calls));
  module.attr("version") = BACKSPOOL_VERSION;
  module.def("keywords_of", keywords_of);
  bind_models(module);
  bind_jobs(module);
}
