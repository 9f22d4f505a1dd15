# Every stage on one GPU of 141 GB, such as an H200. The weights take 71 GB.
version: 1
model: Qwen/Qwen3-Omni-30B-A3B-Instruct
device: cuda
stages:
  vision: {gpu: 0.07}
  audio: {gpu: 0.07}
  thinker: {gpu: 0.65}
  talker: {gpu: 0.14}
  code2wav: {gpu: 0.07}
