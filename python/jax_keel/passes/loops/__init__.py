"""Passes that make or change loops."""
