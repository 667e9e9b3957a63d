#include "runs/settings/hints.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "framework/io/text.h"

namespace backspool {
namespace {

struct ForeignKey {
  std::string_view theirs, ours, remark = {};
};

/// A key may be here twice, for different commands.
constexpr ForeignKey kForeignKeys[] = {
    {"num_train_epochs", "epochs"},
    {"num_epochs", "epochs"},
    {"max_steps", "max_iters"},
    {"per_device_train_batch_size", "examples_per_update", "which counts all batches and ranks"},
    {"per_device_eval_batch_size", "batch_size"},
    {"train_batch_size", "batch_size"},
    {"micro_batch_size", "batch_size"},
    {"max_length", "block_size"},
    {"max_seq_length", "block_size"},
    {"max_position_embeddings", "block_size"},
    {"n_positions", "block_size"},
    {"packing", "block_size", "the length of the rows, which are always packed"},
    {"gradient_checkpointing", "recompute"},
    {"n", "num_samples"},
    {"lr", "learning_rate"},
    {"lr_scheduler_type", "lr_schedule"},
    {"warmup_steps", "warmup_iters"},
    {"warmup_ratio", "warmup_iters", "which counts updates"},
    {"optim", "optimizer"},
    {"adam_beta1", "beta1"},
    {"adam_beta2", "beta2"},
    {"adam_epsilon", "eps"},
    {"max_grad_norm", "grad_clip"},
    {"bf16", "dtype", "set to bfloat16"},
    {"fp16", "dtype", "set to bfloat16"},
    {"torch_dtype", "dtype"},
    {"use_cpu", "device", "set to cpu"},
    {"no_cuda", "device", "set to cpu"},
    {"device_map", "device"},
    {"data_seed", "seed"},
    {"output_dir", "out_dir"},
    {"logging_dir", "out_dir"},
    {"overwrite_output_dir", "overwrite"},
    {"resume_from_checkpoint", "resume"},
    {"logging_steps", "log_interval"},
    {"logging_strategy", "log_interval"},
    {"eval_steps", "eval_interval"},
    {"eval_strategy", "eval_interval"},
    {"evaluation_strategy", "eval_interval"},
    {"save_steps", "checkpoint_interval"},
    {"save_strategy", "checkpoint_interval"},
    {"save_total_limit", "keep_interval", "which keeps a model every so many updates"},
    {"report_to", "tensorboard", "set to true"},
    {"model_name_or_path", "init_from"},
    {"model_name_or_path", "model"},
    {"model_type", "model"},
    {"tokenizer_name", "tokenizer"},
    {"dataset_name", "dataset", "which takes files or URLs"},
    {"train_file", "dataset"},
    {"train_dataset", "dataset"},
    {"validation_file", "val_dataset"},
    {"eval_dataset", "val_dataset"},
    {"validation_split_percentage", "val_fraction", "from 0 to 1"},
    {"dataset_text_field", "text_field"},
    {"assistant_only_loss", "train_on", "set to replies"},
    {"completion_only_loss", "train_on", "set to replies"},
    {"chat_template_path", "chat_template"},
    {"dataloader_num_workers", "threads"},
    {"dataset_num_proc", "threads"},
    {"num_hidden_layers", "n_layer"},
    {"num_attention_heads", "n_head"},
    {"num_key_value_heads", "n_kv_head"},
    {"hidden_size", "n_embd"},
    {"intermediate_size", "n_hidden"},
    {"n_inner", "n_hidden"},
    {"tie_word_embeddings", "tie_embeddings"},
    {"attention_dropout", "dropout"},
    {"attention_bias", "bias"},
    {"use_peft", "lora_rank"},
    {"load_in_4bit", "weights", "with q4_0"},
    {"load_in_8bit", "weights", "with q8_0"},
    {"quantization_bit", "weights", "with q4_0 or q8_0"},
    {"r", "lora_rank"},
    {"lora_r", "lora_rank"},
    {"lora_target_modules", "lora_targets"},
    {"target_modules", "lora_targets"},
    {"max_length", "max_new_tokens", "which leaves out the prompt"},
    {"num_return_sequences", "num_samples"},
    {"do_sample", "temperature", "where 0 is greedy"},
    {"stop_strings", "stop"},
    {"add_bos_token", "add_bos"},
    {"beta", "dpo_beta", "or for GRPO kl_beta"},
    {"reward_funcs", "reward"},
    {"max_completion_length", "max_new_tokens"},
    {"teacher_model", "teacher"},
    {"max_model_len", "context"},
    {"max_num_seqs", "max_sequences"},
    {"gpu_memory_utilization", "cache_tokens", "which counts tokens"},
    {"quantization", "weights", "with q4_0 or q8_0"},
    {"lora_modules", "adapter"},
    {"speculative_config", "speculate"},
};

/// The fewest letters to add, drop, change or swap with the next.
size_t slips_between(std::string_view a, std::string_view b) {
  std::vector<std::vector<size_t>> cost(a.size() + 1, std::vector<size_t>(b.size() + 1));
  std::iota(cost[0].begin(), cost[0].end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    cost[i][0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      cost[i][j] = std::min({cost[i - 1][j] + 1, cost[i][j - 1] + 1,
                             cost[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        cost[i][j] = std::min(cost[i][j], cost[i - 2][j - 2] + 1);
    }
  }
  return cost.back().back();
}

}  // namespace

std::string suggestion(std::string_view word, const std::vector<std::string>& names) {
  if (word.size() > 100 || names.empty()) return "";
  const auto slips = [&](const std::string& name) { return slips_between(lowered(word), name); };
  const std::string& nearest = *std::ranges::min_element(names, {}, slips);
  const bool is_near = 4 * slips(nearest) <= std::max(word.size(), nearest.size());
  return is_near ? "; did you mean " + nearest + "?" : "";
}

std::string hint_for_key(std::string_view key, const std::vector<std::string>& keys) {
  for (const auto& [theirs, ours, remark] : kForeignKeys) {
    if (theirs == lowered(key) && std::ranges::count(keys, ours) > 0)
      return fmt::format("; use {}{}{}", ours, remark.empty() ? "" : ", ", remark);
  }
  return suggestion(key, keys);
}

std::optional<std::string> refusal_for(const std::filesystem::filesystem_error& error) {
  const std::error_code code = error.code();
  if (code != std::errc::filename_too_long && code != std::errc::too_many_symbolic_link_levels &&
      code != std::errc::permission_denied)
    return std::nullopt;
  return fmt::format("cannot use {}: {}; check the path", error.path1().string(), code.message());
}

}  // namespace backspool
