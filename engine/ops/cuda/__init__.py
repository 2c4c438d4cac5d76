"""The back end that launches our own kernels from a kernel pack."""
