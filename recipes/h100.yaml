format: 1
description: Hopper GPUs (H100, H200, GH200)
extends: cuda
match:
  architectures: [90]
architectures: [90]
settings:
  max_running_requests: 256
  chunked_prefill_size: 8192
boards:
  h100: {gpu_names: [H100 80GB HBM3], memory: 81089MiB, sms: 132, bandwidth_gbps: 3350}
  h200: {gpu_names: [H200], memory: 143156MiB, sms: 132, bandwidth_gbps: 4800}
  gh200: {gpu_names: [GH200], memory: 97280MiB, sms: 132, bandwidth_gbps: 4000}
