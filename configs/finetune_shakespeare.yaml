# Fine-tunes OpenAI's GPT-2 on Shakespeare: seconds on a GPU, and some minutes on a CPU.
init_from: openai-community/gpt2
dataset: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt

block_size: 256
batch_size: 4

learning_rate: 1.0e-4
max_iters: 40
log_interval: 5
eval_interval: 20
eval_iters: 5
