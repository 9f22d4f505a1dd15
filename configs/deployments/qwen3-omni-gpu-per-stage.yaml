# Five GPUs. The thinker's needs 80 GB or more; with smaller ones, give it `ranks: 2`.
version: 1
model: Qwen/Qwen3-Omni-30B-A3B-Instruct
device: cuda
stages:
  vision: {gpu: 1}
  audio: {gpu: 1}
  thinker: {gpu: 1}
  talker: {gpu: 1}
  code2wav: {gpu: 1}
