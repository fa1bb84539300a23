"""Images in messages: from a file's bytes to the embeddings that stand in the prompt."""
