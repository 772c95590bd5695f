"""The graph IR, its StableHLO reader and writer, its verifier and the rewrite machinery."""
