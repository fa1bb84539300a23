"""Jobs, who runs next, and the KV blocks that they hold. It has no tensors."""
