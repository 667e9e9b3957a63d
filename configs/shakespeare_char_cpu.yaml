# The same text with a model that two CPU cores train in a minute or two.
base: shakespeare_char.yaml

n_layer: 4
n_head: 4
n_embd: 128
dropout: 0

block_size: 64
batch_size: 12

max_iters: 2000
eval_iters: 100
