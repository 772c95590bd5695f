"""The graph IR: its types and ops, how it is edited and verified, and its form as StableHLO."""
