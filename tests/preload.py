"""What the tests' fork server imports once, rather than each rank every time."""

import contextlib
import gc

import pytest  # noqa: F401
import torch

import did_megatron.diagnostics.kernel_check
import did_megatron.launchers.evaluating
import did_megatron.training.loop  # noqa: F401
import helpers  # noqa: F401
from did_megatron.parallel.compat.deepspeed import import_deepspeed

with contextlib.suppress(ImportError):  # the wheelhouse has none
    import mlflow.store.tracking.sqlalchemy_store  # noqa: F401
if not torch.cuda.device_count():  # otherwise it is for each run to choose its accelerator
    import_deepspeed(torch.device("cpu"))
gc.freeze()  # or every rank's first collection would copy all of this memory
