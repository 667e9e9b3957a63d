# A depth sweep that two CPU cores finish in about five minutes. It uses TinyStories' small file.
base: tinystories_char.yaml
dataset: https://huggingface.co/datasets/roneneldan/TinyStories/resolve/main/TinyStoriesV2-GPT4-valid.txt

n_head: 4
n_embd: 96
block_size: 64
batch_size: 16

learning_rate: 3.0e-3
min_lr: 3.0e-4
max_iters: 1500
eval_iters: 30

sweep:
  n_layer: [1, 2, 4, 6]
