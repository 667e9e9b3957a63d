# How does depth change the loss?
base: tinystories_char.yaml

sweep:
  n_layer: [2, 4, 8, 12]
