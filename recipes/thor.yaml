format: 1
description: Jetson Thor on JetPack 7
extends: cuda
match:
  architectures: [110]
  min_l4t: 38
runtime: driver
architectures: [110]
torch:
  requirement: torch==2.14.1+cu130
  index_url: https://download.pytorch.org/whl/cu130
older_driver: null
container:
  driver_base_image: ubuntu:24.04
  platform: linux/arm64
  gpu_flags: [--runtime, nvidia]
  l4t: 38+
memory:
  unified: true
  reserve: 4GiB
  kv_limit: 16GiB
settings:
  max_running_requests: 32
  output_head: split
boards:
  thor-t4000: {modules: [p3834-0000], memory: 61GiB, system_memory: 3GiB, sms: 12, bandwidth_gbps: 273}
  thor-t5000: {modules: [p3834-0008], memory: 125492MiB, system_memory: 3GiB, sms: 20, bandwidth_gbps: 273}
