"""The `genq` command."""
