"""Storage comes last: which values share it, where it lies and when it is freed."""
