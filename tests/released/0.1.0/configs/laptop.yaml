# Two workers and one copy of the decoder, for a few cores:  epd serve --config configs/laptop.yaml
topology: 1E1PD
max_num_seqs: 8
kv_cache_bytes: 512MiB
mm_processor_kwargs: {max_pixels: 1048576, num_frames: 8}  # five tiles a photograph, eight a clip
reduced_jpeg_decoding: true
