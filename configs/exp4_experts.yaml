# Do experts beat a dense model in the same time? Run it where there is a corpus/ of token files.
base: modern.yaml
dataset: corpus/train.bin
val_dataset: corpus/val.bin
tokenizer: corpus/tokenizer.json

n_layer: 8
n_head: 4
n_embd: 512
block_size: 1024
batch_size: 32

# Saves come out of the time, and the experts' are larger, so only a small one is made.
max_minutes: 0.75
checkpoint_interval: 0
save_dtype: bfloat16
eval_interval: 10000
eval_iters: 40
sample: {num_samples: 1, max_new_tokens: 64}

sweep:
  model: [qwen3, qwen3_moe]
