# Every stage on one GPU of 40 GB, for 16 conversations at once.
version: 1
model: Qwen/Qwen3-Omni-30B-A3B-Instruct
device: cuda
stages:
  vision: {gpu: 0.143}
  audio: {gpu: 0.112}
  thinker: {gpu: 0.555, quantization: int4, kv_cache_gb: 3, max_batch: 32}
  talker: {gpu: 0.115, quantization: int4, kv_cache_gb: 0.75, max_batch: 32}
  code2wav: {gpu: 0.075, max_batch: 32}
limits: {max_audio_seconds: 1200}
