"""Programs: assembling one from a plan, and running it on the native executor."""
