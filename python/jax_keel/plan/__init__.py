"""From a graph of kernels to a program: order, streams and memory."""
