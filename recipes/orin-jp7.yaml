format: 1
description: Jetson Orin on JetPack 7
extends: orin
match:
  architectures: [87]
  min_l4t: 38
cuda: "13.2"
torch:
  requirement: torch==2.14.1+cu132
  index_url: https://download.pytorch.org/whl/cu132
constraints: []
extras:
  flashinfer: [flashinfer-python, triton]
container:
  base_image: nvidia/cuda:13.2.0-runtime-ubuntu24.04
  l4t: 38+
  packages: []
  libraries: []
boards:
  orin-nano-8gb: {memory: 7486MiB}
  orin-nx-8gb: {memory: 7486MiB}
