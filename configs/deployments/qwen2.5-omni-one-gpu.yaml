# Every stage on one GPU of 48 GB or more.
version: 1
model: Qwen/Qwen2.5-Omni-7B
device: cuda
stages:
  vision: {gpu: 0.1}
  audio: {gpu: 0.1}
  thinker: {gpu: 0.5}
  talker: {gpu: 0.18}
  token2wav: {gpu: 0.12}
