"""Counts the bytes in tensors."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Growth(TorchDispatchMode):
    """The most bytes that the tensors made inside it hold at once."""

    now = peak = 0

    def __torch_dispatch__(self, operation, _types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        given = {id(item.untyped_storage()) for item in tree_leaves((arguments, options)) if torch.is_tensor(item)}
        for storage in (item.untyped_storage() for item in tree_leaves(result) if torch.is_tensor(item)):
            if id(storage) not in given and storage.device.type != "meta":
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)
