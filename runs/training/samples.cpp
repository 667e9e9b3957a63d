#include "runs/training/samples.h"

#include <algorithm>

#include "framework/core/reporting.h"
#include "runs/generating/text_generator.h"

namespace backspool {

GenerationRequest request_in_run(SampleOptions options, const Plan& plan) {
  const ConversationData* chats = plan.data.conversations.get();
  if ((chats == nullptr && plan.groups(false) == 0) || options.pre_tokenized)
    return options.request_for(plan.model);
  const Example* first = chats != nullptr ? chats->validation.first_conversation() : nullptr;
  if (chats != nullptr && first == nullptr) first = chats->train.first_conversation();
  const int split = plan.groups(true) > 0 ? 1 : 0;
  if (plan.pairs) first = (*plan.pairs)[split][0][0].get();
  if (!options.prompt.empty() || !options.file.empty()) {
    options.instruct |= !plan.model.tokenizer->chat_settings().templates.empty();
  } else if (plan.prompts) {
    options.prompt_ids = (*plan.prompts)[split][0].request.prompt;
  } else if (first != nullptr) {
    const auto length =
        std::find(first->counts.begin(), first->counts.end(), true) - first->counts.begin();
    options.prompt_ids.assign(first->ids.begin(), first->ids.begin() + length);
  }
  return options.request_for(plan.model);
}

GenerationRequest sample_request(const Plan& plan) {
  // One seed throughout, so that samples differ only by what the model has learnt.
  const SampleOptions options{
      .prompt = plan.config.sample_prompt,
      .max_new_tokens = std::min<int64_t>(256, plan.config.shape.block_size),
      .seed = plan.config.seed};
  try {
    return request_in_run(options, plan);
  } catch (const InputError& error) {
    refuse("sample_prompt: {}", error.what());
  }
}

std::string draw_sample(const Plan& plan, const LanguageModel& model, int64_t step) {
  const GenerationRequest request = sample_request(plan);
  const Tokenizer* tokenizer = plan.model.tokenizer.get();
  std::string text = prompt_text(tokenizer, request.prompt);
  // A sample is no part of what the run's observer hears, and a stop waits for its end.
  TextGenerator generator(model, tokenizer, limits_for({&request, 1}));
  for (generator.submit(request); !generator.is_idle();) {
    for (const TextUpdate& update : generator.step()) {
      if (update.finish != Finish::not_yet) finish_reason(update);  // It throws at a failure.
      text += update.text;
    }
  }
  return fmt::format("{}{} ===\n{}\n\n", kSampleHeading, step, text);
}

}  // namespace backspool
