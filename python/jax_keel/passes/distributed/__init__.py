"""Passes for programs that run on several devices."""
