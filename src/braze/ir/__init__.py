"""The intermediate representations: plain, immutable data."""
