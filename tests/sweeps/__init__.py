"""Checks that run as many cases as there is time for. `tests/sweep.py` is their command."""
