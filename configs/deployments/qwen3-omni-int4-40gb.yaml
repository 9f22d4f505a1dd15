# Every stage on one GPU of 40 GB, for 16 conversations at once.
version: 1
model: Qwen/Qwen3-Omni-30B-A3B-Instruct
device: cuda
stages:
  vision: {gpu: 0.143}
  audio: {gpu: 0.141}
  thinker: {gpu: 0.551, quantization: int4, kv_cache_gb: 3, max_batch: 32}
  talker: {gpu: 0.105, quantization: int4, kv_cache_gb: 0.75, max_batch: 32}
  code2wav: {gpu: 0.06, max_batch: 32}
