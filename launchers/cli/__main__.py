"""Runs `did` as a module, which is how launchers start it."""

import sys

from did_megatron.launchers.cli import main

sys.exit(main())
