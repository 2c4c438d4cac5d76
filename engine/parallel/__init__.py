"""Tensor parallelism: several processes, the ranks, each hold a share of every decoder layer.

Rank 0 is an ordinary engine. It alone schedules, embeds, encodes pictures and samples. For each step it sends the
others the batch and its embeddings, and all run the layers together, summing after attention and after the MLP.
"""
