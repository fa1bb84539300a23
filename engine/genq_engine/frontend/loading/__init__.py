"""Finds and reads the small files of a checkpoint: its config and its tokenizer."""
