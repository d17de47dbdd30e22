"""The top-level alias `launchers`, which released commands and queued Slurm jobs name. Nothing imports it."""

from did_megatron import launchers

__path__ = launchers.__path__
