"""Holding an answer to a schema, a pattern or a grammar, through llguidance."""
