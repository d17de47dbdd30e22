"""The checks of `did doctor`: of this machine, of a job's ranks, and the acceptance test of `--full`."""
