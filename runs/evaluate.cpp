#include "runs/evaluate.h"

#include "framework/core/reporting.h"
#include "runs/evaluation/evaluation.h"

namespace backspool {

double Scores::operator[](std::string_view name) const {
  const auto found = std::ranges::find(all, name, &Score::name);
  require(found != all.end(), "Scores: there is no {}", name);
  return found->value;
}

Scores evaluate(const Model& model, const Settings& settings, const Control& control) {
  const ControlScope scope(control);
  return evaluate_loaded(model.loaded(), options_from<EvalOptions>(settings));
}

Scores evaluate(const std::string& name, const Settings& settings, const Control& control) {
  const ControlScope scope(control);
  EvalOptions wanted;
  Runtime runtime;
  Options options;
  wanted.add_options(options);
  runtime.add_options(options);
  options.apply(settings);
  Scores result;
  evaluate_each({name}, wanted, runtime, [&](size_t, const Scores& scores) { result = scores; });
  return result;
}

}  // namespace backspool
