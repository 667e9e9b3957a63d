# A small Llama, with grouped queries, on the same text. It also suits a CPU.
base: shakespeare_char_cpu.yaml

model: llama
n_kv_head: 2
