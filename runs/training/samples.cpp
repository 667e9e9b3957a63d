#include "runs/training/samples.h"

#include "runs/inference/sampling.h"

namespace backspool {

GenerationRequest sample_request(const Plan& plan) {
  // One seed throughout, so that samples differ only by what the model has learnt.
  const SampleOptions options{
      .prompt = plan.config.sample_prompt,
      .max_new_tokens = std::min<int64_t>(256, plan.config.shape.block_size),
      .seed = plan.config.seed};
  try {
    return options.request_for(plan.model);
  } catch (const InputError& error) {
    refuse("sample_prompt: {}", error.what());
  }
}

std::string draw_sample(const Plan& plan, const LanguageModel& model, int64_t step) {
  const GenerationRequest request = sample_request(plan);
  std::vector<int32_t> ids = request.prompt;
  const Generation drawn = Generator(model, request).run();
  std::ranges::copy_if(drawn.samples[0].ids, std::back_inserter(ids), [&](int32_t id) {
    return std::ranges::count(request.stop_tokens, id) == 0;
  });
  return fmt::format("{}{} ===\n{}\n\n", kSampleHeading, step,
                     prompt_text(plan.model.tokenizer.get(), ids));
}

}  // namespace backspool
