"""The subcommands of `genq` that run a model."""
