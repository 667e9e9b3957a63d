# How does the number of heads, at one width, change the loss?
base: tinystories_char.yaml

sweep:
  n_head: [4, 8, 16, 32]
