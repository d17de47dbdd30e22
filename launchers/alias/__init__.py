"""Installed as the top-level `launchers`, which released commands and queued Slurm jobs name. Nothing imports it."""

from did_megatron import launchers

__path__ = launchers.__path__
