"""What this machine is: board, GPU, memory, software and telemetry. Nothing here imports torch."""
