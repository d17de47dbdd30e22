"""What the tests' fork server imports once, rather than each rank every time."""

import contextlib
import gc

import pytest  # noqa: F401
import torch

import did_megatron.diagnostics.kernel_check
import did_megatron.launchers.cli.train
import did_megatron.launchers.evaluating
import did_megatron.objectives.built_in
import did_megatron.optim.muon
import did_megatron.train
import did_megatron.training.loop
import helpers  # noqa: F401
from did_megatron.parallel.compat.deepspeed import import_deepspeed

with contextlib.suppress(ImportError):  # the wheelhouse has none
    import mlflow.store.tracking.sqlalchemy_store  # noqa: F401
if not torch.cuda.device_count():  # otherwise it is for each run to choose its accelerator
    import_deepspeed(torch.device("cpu"))
    import did_megatron.parallel.compat.zero1  # noqa: F401
gc.freeze()  # or every rank's first collection would copy all of this memory
