# The model and the training that the three shape sweeps share.
dataset: https://huggingface.co/datasets/roneneldan/TinyStories/resolve/main/TinyStoriesV2-GPT4-train.txt
tokenizer: char

n_layer: 6
n_head: 8
n_embd: 256
bias: false
dropout: 0

block_size: 256
batch_size: 64
gradient_accumulation_steps: 1

learning_rate: 1.0e-3
min_lr: 1.0e-4
warmup_iters: 100
beta2: 0.99
max_iters: 5000

log_interval: 10
eval_interval: 250
eval_iters: 200

sample:
  num_samples: 5
  max_new_tokens: 1000
