# Frozen: every later release must read this file as it stands. It uses each key of format 1.
format: 1
name: rover
description: The rover's Orin NX
extends: orin
match: {architectures: [87], min_l4t: 36, max_l4t: 36}
device: cuda
cuda: 12.6
architectures: [87]
torch: {requirement: torch==2.8.0, index_url: "https://mirror.example/jp6"}
older_driver:
  cuda: 12.2
  torch: {requirement: torch==2.8.0}
constraints: [numpy<2]
extras: {triton: [triton==3.4.0]}
container: {base_image: "rover/base:1", platform: linux/arm64, gpu_flags: [--runtime, nvidia]}
memory: {unified: true, fraction: 0.8, reserve: 2GiB, kv_limit: 1GiB, host_overhead: 1200MiB, gpu_overhead: 400MiB}
backends: [cuda, reference]
required_backends: [cuda]
settings: {model_path: Qwen/Qwen3-1.7B, quantization: int4, port: 8000}
boards:
  rover:
    modules: [p3767-0000]
    gpu_names: [Orin]
    memory: 15GiB
    system_memory: 6GiB
    sms: 8
    bandwidth_gbps: 102.4
    settings: {context_length: 4096}
