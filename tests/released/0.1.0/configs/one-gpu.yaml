# The three stages on fractions of one GPU:  epd serve --config configs/one-gpu.yaml
# Each sizes its KV pool from its fraction of the GPU's memory, less its weights.
topology: 1E1P1D
roles:
  E: {num_gpus: 0.15}
  P: {num_gpus: 0.35}
  D: {num_gpus: 0.5}
