# A Llama of the same depth and width under AdamW, on the same corpus.
model: llama
dataset: corpus/train.bin
val_dataset: corpus/val.bin
tokenizer: corpus/tokenizer.json

n_layer: 8
n_head: 8
n_embd: 512
block_size: 1024
batch_size: 32

learning_rate: 1.0e-3
max_iters: 1536
eval_interval: 0
checkpoint_interval: 10000
log_interval: 4
