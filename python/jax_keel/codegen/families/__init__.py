"""One module for each family of kernels. Its `schedule` turns a fusion into a kernel."""
