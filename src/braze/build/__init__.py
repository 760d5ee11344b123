"""Turning source text into loaded kernels: the toolchain interface, the disk cache, workers."""
