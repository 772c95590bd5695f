"""Runs the compiler, and builds, stores and loads what it makes."""
