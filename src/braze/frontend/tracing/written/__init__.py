"""Makes one op for each pass of attention that is written out, so that no score is saved."""
