"""Turning source text into loaded kernels: the toolchain interface, the cache, jobs, workers."""
