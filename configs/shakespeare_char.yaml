# A character-level GPT of 10.7 million parameters on Shakespeare, for a GPU.
dataset: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt

n_layer: 6
n_head: 6
n_embd: 384
dropout: 0.2

block_size: 256
batch_size: 64

learning_rate: 1.0e-3
beta2: 0.99
max_iters: 5000
eval_iters: 200
