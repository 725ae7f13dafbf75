"""The command line: parse, call `runs`, print."""

from raymiml.cli.commands import main

__all__ = ["main"]
