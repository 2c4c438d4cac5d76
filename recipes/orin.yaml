format: 1
description: Jetson Orin on JetPack 6
extends: cuda
match:
  architectures: [87]
  min_l4t: 36
  max_l4t: 36
runtime: driver
cuda: "12.6"
architectures: [87]
torch:
  # PyPI's torch installs here without complaint, and then finds no GPU.
  requirement: torch==2.8.0
  index_url: https://pypi.jetson-ai-lab.io/jp6/cu126
older_driver: null
constraints:
  # That torch was built against NumPy 1.
  - numpy<2
extras:
  # FlashInfer supports neither CUDA 12.6 nor, any longer, Python 3.10.
  flashinfer: null
container:
  driver_base_image: ubuntu:24.04
  base_image: nvcr.io/nvidia/l4t-jetpack:r36.4.0
  platform: linux/arm64
  gpu_flags: [--runtime, nvidia]
  l4t: "36"
  # That torch links to these, and neither its base image nor JetPack has them.
  packages: [libopenblas0]
  libraries: [nvidia-cudss-cu12==0.7.*]
memory:
  unified: true
  # MemAvailable is only an upper bound on what the GPU's allocator can get.
  reserve: 640MiB
  kv_limit: 4GiB
settings:
  max_running_requests: 8
  chunked_prefill_size: 512
  output_head: split
  # A 1280 x 720 frame is seen whole.
  max_pixels: 1000000
# Bandwidths and clocks are those of the fastest power mode, with the Super configuration on a Nano.
# 401408 pixels are two tiles of 448 x 448: with fewer, InternVL could not tile at all.
boards:
  orin-nano-4gb:
    modules: [p3767-0004]
    memory: 3600MiB
    system_memory: 500MiB
    sms: 4
    bandwidth_gbps: 51
    gpu_mhz: 1020
    default_model_quantization: int8
    settings:
      model_path: HuggingFaceTB/SmolVLM-256M-Instruct
      max_running_requests: 4
      chunked_prefill_size: 256
      max_pixels: 401408
  orin-nano-8gb:
    modules: [p3767-0003, p3767-0005]
    memory: 7620MiB
    system_memory: 1300MiB
    sms: 8
    bandwidth_gbps: 102
    gpu_mhz: 1020
    default_model_quantization: int4
    settings: {max_pixels: 401408}
  orin-nx-8gb:
    modules: [p3767-0001]
    memory: 7620MiB
    system_memory: 1300MiB
    sms: 8
    bandwidth_gbps: 102.4
    gpu_mhz: 1173
    default_model_quantization: int4
    settings: {max_pixels: 401408}
  orin-nx-16gb:
    modules: [p3767-0000]
    memory: 15388MiB
    system_memory: 1500MiB
    sms: 8
    bandwidth_gbps: 102.4
    gpu_mhz: 1173
  agx-orin-32gb:
    modules: [p3701-0000, p3701-0004]
    memory: 30623MiB
    system_memory: 2GiB
    sms: 14
    bandwidth_gbps: 204.8
    gpu_mhz: 930
    settings: {max_running_requests: 16, chunked_prefill_size: 1024}
  agx-orin-64gb:
    modules: [p3701-0000, p3701-0002, p3701-0005, p3701-0008]
    memory: 62840MiB
    system_memory: 2GiB
    sms: 16
    bandwidth_gbps: 204.8
    gpu_mhz: 1300
    settings: {max_running_requests: 16, chunked_prefill_size: 1024}
