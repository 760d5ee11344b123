"""Finding faults in braze: provenance, checking results, saving repros, and shrinking them."""
