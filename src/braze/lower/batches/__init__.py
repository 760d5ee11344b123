"""Turns independent products of one shape into one batched product, before a graph is lowered."""
