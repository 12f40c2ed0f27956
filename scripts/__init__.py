"""The `norn` command: one module or package a subcommand."""
