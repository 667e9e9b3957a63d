# GPT-2 small from scratch, on 10 billion tokens. Give it data:
#
#   backspool prepare 'corpus/*.jsonl' --tokenizer openai-community/gpt2 -o tokens
#   backspool train configs/gpt2_124m.yaml --dataset=tokens
tokenizer: openai-community/gpt2
vocab_size: 50257
val_fraction: 0.005

n_layer: 12
n_head: 12
n_embd: 768
bias: true

# Half a million tokens in an update.
block_size: 1024
batch_size: 32
gradient_accumulation_steps: 16

learning_rate: 6.0e-4
max_iters: 19_000
warmup_iters: 700
eval_interval: 500
