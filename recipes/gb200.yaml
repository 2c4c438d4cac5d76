format: 1
description: Data-centre Blackwell GPUs (GB200, B200)
extends: cuda
match:
  architectures: [100]
architectures: [100]
older_driver:
  # The first release that knows SM100.
  cuda: "12.8"
  torch:
    requirement: torch==2.9.1+cu128
    index_url: https://download.pytorch.org/whl/cu128
settings:
  max_running_requests: 256
  chunked_prefill_size: 8192
boards:
  gb200: {gpu_names: [GB200], memory: 186GB, sms: 152, bandwidth_gbps: 8000}
  b200: {gpu_names: [B200], memory: 182631MiB, sms: 148, bandwidth_gbps: 8000}
