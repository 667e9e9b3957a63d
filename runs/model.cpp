#include "runs/model.h"

#include "framework/core/reporting.h"
#include "runs/generating/sampling.h"
#include "runs/generating/text_generator.h"

namespace backspool {
namespace {

const Tokenizer& tokenizer_of(const LoadedModel& model) {
  if (!model.source.tokenizer) refuse("{} has no tokenizer", model.source.folder.string());
  return *model.source.tokenizer;
}

/// For prompts that are given apart from the settings.
SampleOptions request_options(const Settings& defaults, const Settings& settings) {
  SampleOptions result;
  Options options;
  result.add_request_options(options);
  options.apply(defaults);
  options.apply(settings);
  return result;
}

SampleOptions sample_options(Settings defaults, const Settings& settings) {
  defaults.insert(defaults.end(), settings.begin(), settings.end());
  return options_from<SampleOptions>(defaults);
}

struct PromptReader {
  const RequestMaker& maker;
  const SampleOptions& options;

  GenerationRequest operator()(const std::string& text) const {
    return maker.from_prompt(options, text);
  }
  GenerationRequest operator()(const std::vector<int32_t>& ids) const {
    return maker.from_ids(options, ids);
  }
  GenerationRequest operator()(const std::vector<ChatMessage>& messages) const {
    if (messages.empty()) refuse("the chat has no messages");
    Chat chat;
    for (const auto& [role, content] : messages) {
      if (valid_length(role) < role.size() || valid_length(content) < content.size())
        refuse("message {} is not UTF-8", chat.messages.size() + 1);
      chat.add(role, content);
    }
    return maker.from_chat(options, std::move(chat));
  }
  GenerationRequest operator()(const JsonChat& chat) const {
    return maker.from_chat(options, Chat::from_json(chat.json, "the chat"));
  }
};

std::vector<GenerationRequest> requests_for(std::span<const Prompt> prompts, SampleOptions options,
                                            const ModelSource& source) {
  const RequestMaker maker(source, options.chat_template);
  const uint64_t seed = options.seed ? *options.seed : random_seed();
  std::vector<GenerationRequest> requests;
  try {
    for (const Prompt& prompt : prompts) {
      if (!requests.empty() && stop_requested()) break;
      options.seed = static_cast<int64_t>(seed + requests.size());
      requests.push_back(std::visit(PromptReader{maker, options}, prompt));
    }
  } catch (const InputError& error) {
    if (prompts.size() == 1) throw;
    refuse("prompt {}: {}", requests.size() + 1, error.what());
  }
  return requests;
}

}  // namespace

struct CompletionStream::State {
  State(std::shared_ptr<const LoadedModel> loaded, const GenerationRequest& request)
      : model(std::move(loaded)), growing(request) {
    const ComputeScope compute(model->runtime);
    generator = std::make_unique<TextGenerator>(*model->network, model->source.tokenizer.get(),
                                                limits_for({&request, 1}));
    generator->submit(request);
  }
  ~State() {
    const auto turn = model->network->store().device().take_turn();
    generator.reset();
  }

  std::shared_ptr<const LoadedModel> model;
  GrowingResult growing;
  std::unique_ptr<TextGenerator> generator;  ///< Null once it has ended, which frees its cache.
};

std::optional<std::string> CompletionStream::next(const Control& control) {
  const ControlScope scope(control);
  const ComputeScope compute(state_->model->runtime);
  std::string text;
  while (state_->generator && text.empty()) {
    check_stop();
    auto generator = std::move(state_->generator);  // A failure ends the stream.
    for (const TextUpdate& update : generator->step()) text += state_->growing.add(update).text;
    if (state_->growing.unfinished > 0) state_->generator = std::move(generator);
  }
  return text.empty() ? std::nullopt : std::optional(text);
}

const Completions& CompletionStream::result() const { return state_->growing.result; }

Model load(const std::string& name, const Settings& settings, const Control& control) {
  const ControlScope scope(control);
  Runtime runtime;
  SampleOptions sampling;
  Options later, all;
  sampling.add_sampling_options(later);
  sampling.add_sampling_options(all);
  runtime.add_options(all);
  all.apply(settings);
  Settings defaults = settings;
  std::erase_if(defaults, [&](const Setting& s) { return later.find(s.key) == nullptr; });
  // The program may change its working directory while it has the model.
  const std::string lasting = is_local(name) ? fs::absolute(expand_home(name)).string() : name;
  return Model(std::make_shared<LoadedModel>(ModelSource(lasting, runtime.base_model), runtime),
               std::move(defaults));
}

int64_t Model::vocab_size() const { return loaded_->source.spec.vocab_size; }
int64_t Model::context_length() const { return loaded_->source.spec.context; }

std::vector<int32_t> Model::encode(std::string_view text, bool add_special) const {
  return encode_prompt(tokenizer_of(*loaded_), text, add_special);
}

std::string Model::decode(const std::vector<int32_t>& ids) const {
  return decode_ids(tokenizer_of(*loaded_), ids);
}

Completions Model::generate(const std::string& prompt, const Settings& settings,
                            const Control& control) const {
  const ControlScope scope(control);
  SampleOptions options = sample_options(defaults_, settings);
  options.prompt = prompt;
  return backspool::generate(*loaded_, options.request_for(loaded_->source));
}

Completions Model::generate_from_ids(const std::vector<int32_t>& prompt, const Settings& settings,
                                     const Control& control) const {
  const ControlScope scope(control);
  SampleOptions options = sample_options(defaults_, settings);
  options.prompt_ids = prompt;
  return backspool::generate(*loaded_, options.request_for(loaded_->source));
}

Completions Model::chat(const std::vector<ChatMessage>& messages, const Settings& settings,
                        const Control& control) const {
  return generate_all({messages}, settings, control)[0];
}

std::vector<Completions> Model::generate_all(const std::vector<Prompt>& prompts,
                                             const Settings& settings,
                                             const Control& control) const {
  const ControlScope scope(control);
  const std::vector<GenerationRequest> requests =
      requests_for(prompts, request_options(defaults_, settings), loaded_->source);
  double most = 0;
  for (const GenerationRequest& request : requests)
    most += static_cast<double>(request.samples) * static_cast<double>(request.max_new_tokens);
  const ComputeScope compute(loaded_->runtime);
  Progress progress("generating", "tokens", most < 0x1p53 ? static_cast<int64_t>(most) : 0);
  std::vector<Completions> results;
  backspool::generate_all(
      *loaded_->network, loaded_->source.tokenizer.get(), requests,
      [&](Completions done) { results.push_back(std::move(done)); }, &progress);
  return results;
}

CompletionStream Model::stream(const Prompt& prompt, const Settings& settings,
                               const Control& control) const {
  const ControlScope scope(control);
  const SampleOptions options = request_options(defaults_, settings);
  if (options.num_samples != 1)
    refuse("num_samples is {}, but a stream has one sample; use generate", options.num_samples);
  return CompletionStream(std::make_shared<CompletionStream::State>(
      loaded_, requests_for({&prompt, 1}, options, loaded_->source)[0]));
}

std::vector<float> Model::logits(const std::vector<int32_t>& ids) const {
  constexpr int64_t kRowsAtOnce = 256;
  GenerationRequest{.prompt = ids}.check(vocab_size(), context_length());
  const ComputeScope compute(loaded_->runtime);
  const LanguageModel& network = *loaded_->network;
  const Tensor hidden =
      network.hidden_states(Tensor::from_ints(compute.device(), {1, std::ssize(ids)}, ids));
  std::vector<float> all;
  all.reserve(ids.size() * vocab_size());
  for (int64_t first = 0; first < hidden.rows(); first += kRowsAtOnce) {
    check_stop();
    const Tensor padded =
        network.logits(hidden.view_rows(first, std::min(kRowsAtOnce, hidden.rows() - first)));
    const std::vector<float> values = padded.to_floats();
    for (auto row = values.begin(); row != values.end(); row += padded.columns())
      all.insert(all.end(), row, row + vocab_size());
  }
  return all;
}

}  // namespace backspool
