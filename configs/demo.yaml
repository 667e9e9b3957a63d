# What `make demo` trains: a small Llama on this repository's own text. Run it from the root.
dataset: [README.md, docs/*.md, framework/*/*.h, framework/*/*.cpp, cli/*.cpp, runs/*/*.cpp, models/*.cpp]
val_fraction: 0.05

model: llama
n_layer: 4
n_head: 4
n_embd: 128

block_size: 128
batch_size: 8

learning_rate: 3.0e-3
beta2: 0.99
max_iters: 1000
log_interval: 100
eval_iters: 20
