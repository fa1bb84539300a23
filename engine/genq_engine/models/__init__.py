"""Loading a checkpoint, and the two ways to run it over the paged cache."""
