# What from_text.sh trains: a model that a CPU gets somewhere with in minutes.
base: ../configs/modern.yaml

tokenizer: bpe
vocab_size: 2048

n_layer: 4
n_head: 2
n_embd: 128
block_size: 128
batch_size: 16

max_minutes: 5
log_interval: 50
eval_interval: 100
eval_iters: 10

sweep:
  seed: [1]
sample: {num_samples: 3, max_new_tokens: 120}
