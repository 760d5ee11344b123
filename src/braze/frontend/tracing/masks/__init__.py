"""Proves that a mask which depends on no input is causal or empty, so that it is never built."""
