format: 1
description: Ada GPUs (RTX 4090, L4, L40S), on any host CPU
extends: cuda
match:
  architectures: [89]
architectures: [89]
boards:
  rtx-4090: {gpu_names: [RTX 4090], memory: 24563MiB, system_memory: 500MiB, sms: 128, bandwidth_gbps: 1008}
  l4: {gpu_names: [L4], memory: 22GiB, system_memory: 500MiB, sms: 58, bandwidth_gbps: 300}
  l40s: {gpu_names: [L40S], memory: 44GiB, system_memory: 500MiB, sms: 142, bandwidth_gbps: 864}
