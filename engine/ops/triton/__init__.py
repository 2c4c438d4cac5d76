"""Attention in Triton, which compiles for the GPU at hand and so needs no kernel pack."""
