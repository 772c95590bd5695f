"""From a fused group to machine code."""
