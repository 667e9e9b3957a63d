# The modern recipe on a corpus of token files in corpus/.
base: ../../configs/modern.yaml
dataset: corpus/train.bin
val_dataset: corpus/val.bin
tokenizer: corpus/tokenizer.json

n_layer: 8
n_head: 4
n_embd: 512
block_size: 1024
batch_size: 32

max_iters: 528
eval_interval: 0
checkpoint_interval: 10000
log_interval: 4
