format: 1
description: Any other NVIDIA GPU from SM80 up; the architecture is read from the device
device: cuda
cuda: "13.0"
torch:
  # PyPI's build for CUDA 13.0, on x86 and Arm, and the last release for Python 3.10.
  requirement: torch==2.14.1
older_driver:
  cuda: "12.6"
  torch:
    requirement: torch==2.14.1+cu126
    index_url: https://download.pytorch.org/whl/cu126
extras:
  triton: [triton]
  flashinfer: [flashinfer-python, triton]
container:
  base_image: nvidia/cuda:13.0.0-base-ubuntu24.04
  gpu_flags: [--gpus, all]
memory:
  reserve: 512MiB
  host_overhead: 1200MiB
  gpu_overhead: 600MiB
backends: [cuda, triton, reference]
required_backends: [cuda]
settings:
  model_path: Qwen/Qwen3-VL-2B-Instruct
  max_running_requests: 64
  chunked_prefill_size: 2048
