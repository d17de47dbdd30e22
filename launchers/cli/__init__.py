"""The `did` command: a module for each subcommand, which parses its arguments, calls the library and prints."""

from did_megatron.launchers.cli.dispatch import main

__all__ = ["main"]
