"""From stages to kernels: what is recomputed, what shares a loop nest, and in which layout."""
