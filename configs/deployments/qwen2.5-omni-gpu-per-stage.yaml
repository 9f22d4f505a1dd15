# Five GPUs.
version: 1
model: Qwen/Qwen2.5-Omni-7B
device: cuda
stages:
  vision: {gpu: 1}
  audio: {gpu: 1}
  thinker: {gpu: 1}
  talker: {gpu: 1}
  token2wav: {gpu: 1}
