# From `epd plan`, for the workload mix on 2 cores: about 0.856 requests a second with 16 open.
quantization: int8
mm_processor_kwargs:
  size:
    longest_edge: 1024
model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
topology: 2EPD
roles:
  EPD:
    num_gpus: 0
