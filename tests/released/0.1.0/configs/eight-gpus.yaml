# One node with eight GPUs:  epd serve --config configs/eight-gpus.yaml
model: Qwen/Qwen2.5-VL-7B-Instruct
topology: 2E1P2D
max_model_len: 32K
mm_processor_kwargs: {max_pixels: 1003520}  # 1,280 tokens an image
roles:
  E: {num_gpus: 1}
  P: {tensor_parallel_size: 2}
  D: {tensor_parallel_size: 2}
