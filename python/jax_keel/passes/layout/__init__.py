"""Passes that choose how values are stored."""
