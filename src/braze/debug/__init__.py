"""Finding faults in braze: checking results, saving repros, and shrinking them."""
