# 5.7 billion weights, which with AdamW's state need 96 GiB. It takes 85 GiB of host memory.
model: llama
n_layer: 26
n_head: 32
n_kv_head: 8
n_embd: 4096
n_hidden: 14336

block_size: 1024
batch_size: 8

offload: host
recompute: true

# AdamW's first step moves every weight by the whole rate, and at this width 1e-5 doubles the loss.
learning_rate: 5.0e-7
decay_lr: false
max_iters: 10
log_interval: 1
eval_interval: 0
checkpoint_interval: 0
