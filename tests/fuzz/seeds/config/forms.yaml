--- # Forms that YAML allows
n_layer: &n 2
n_head: *n
max-iters: 1_000
bias: True
dataset: ["~/a b.txt", 'é.jsonl']
compile: false
out_dir: >-
  out/x
sweep: {n_embd: [8, 16]}
sample:
  prompt: "a\tb"
