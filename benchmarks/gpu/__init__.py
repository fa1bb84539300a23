"""The GPU table, from seeded random weights in real shapes."""
