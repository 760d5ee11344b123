"""The subcommands of `python -m braze`, a module each."""
