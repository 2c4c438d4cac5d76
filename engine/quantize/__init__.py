"""Writes calibrated 4-bit and 8-bit checkpoints."""
