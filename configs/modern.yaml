# The recipe that reaches a loss soonest. Name it as `base`, and add your data and your shape.
# Heads of 128 suit it best, where the width allows them.
model: qwen3
init_style: modern
tie_embeddings: false

optimizer: muon
muon_lr: 0.035
muon_momentum: 0.9
weight_decay: 0.08

# AdamW, for the embedding, the head and the norms.
embedding_lr: 0.2
learning_rate: 6.0e-3
beta1: 0.7
beta2: 0.99
eps: 1.0e-10

lr_schedule: wsd
warmup_iters: 0
min_lr: 4.0e-4
