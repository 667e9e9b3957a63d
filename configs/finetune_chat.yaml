# Teaches a small chat model GSM8K's way of answering (Cobbe et al., 2021), with LoRA.
# A few hundred rows take a CPU some minutes.
init_from: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: https://raw.githubusercontent.com/openai/grade-school-math/master/grade_school_math/data/train.jsonl
prompt_field: question
completion_field: answer

lora_rank: 16
learning_rate: 1.0e-3
weight_decay: 0
epochs: 1

block_size: 512
batch_size: 2

log_interval: 5
eval_interval: 100
eval_iters: 4
