# The shape of Llama 3.2 1B, from scratch, for an 80 GB GPU. Give it tokens made with Llama 3's
# tokenizer. With another tokenizer, clear vocab_size.
#
#   backspool prepare 'corpus/*.jsonl' --tokenizer meta-llama/Llama-3.2-1B -o tokens
#   backspool train configs/llama_1b.yaml --dataset=tokens
vocab_size: 128256
val_fraction: 0.005

model: llama
n_layer: 16
n_head: 32
n_kv_head: 8
n_embd: 2048
n_hidden: 8192
rope_theta: 500_000

# Half a million tokens in an update.
block_size: 2048
batch_size: 8
gradient_accumulation_steps: 32

learning_rate: 4.0e-4
max_iters: 48_000
warmup_iters: 1000
eval_interval: 1000
save_dtype: bfloat16
