"""Peak memory of live tensors. Process RSS would also count earlier allocations."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class TensorMemory(TorchDispatchMode):
    """Tracks the peak bytes of `initial_tensors` and of all tensors created in the block."""

    def __init__(self, initial_tensors: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak: int = 0
        self._live = 0
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._track_tensors(initial_tensors)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outputs = func(*args, **(kwargs or {}))
        self._track_tensors(leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor))
        return outputs

    def _track_tensors(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
            if local.layout == torch.strided:
                storage = local.untyped_storage()
                if storage not in self._storages:
                    self._storages.add(storage)
                    self._live += storage.nbytes()
                    weakref.finalize(storage, self._release_bytes, storage.nbytes())
        self.peak = max(self.peak, self._live)

    def _release_bytes(self, size: int) -> None:
        self._live -= size
