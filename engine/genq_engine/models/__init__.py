"""Loads a model's weights, and runs them over the paged KV cache."""
