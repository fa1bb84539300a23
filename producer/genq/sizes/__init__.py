"""Checks that a gateway's body or a batch's row is small enough to parse and validate."""
