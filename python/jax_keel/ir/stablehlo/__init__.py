"""A graph from StableHLO, and back."""
