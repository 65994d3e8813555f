"""The sub-commands, a module each, with `configure(parser)` and `execute(args) -> int`."""
