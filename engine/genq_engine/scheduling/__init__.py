"""Who runs next and which KV blocks they hold. Plain Python: no tensors, no model."""
