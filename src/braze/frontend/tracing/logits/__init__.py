"""Runs a product and the loss after it in chunks of rows, so that no step holds all logits."""
