# How does width change the loss?
base: tinystories_char.yaml

sweep:
  n_embd: [128, 192, 256, 384]
