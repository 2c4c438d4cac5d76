"""Families that run on transformers' own modules, over the engine's scheduler and paged cache."""
