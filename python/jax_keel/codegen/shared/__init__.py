"""Kernels that read their extents, and serve the plain cases of a family at every shape."""
