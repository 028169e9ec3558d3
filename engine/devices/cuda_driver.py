"""The CUDA driver, with its status codes turned into exceptions."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

cu: Any = import_module("cuda.bindings.driver")  # a compiled module, opaque to type checkers


class CudaError(RuntimeError):
    """A driver call failed."""


def call(function: Callable[..., tuple[Any, ...]], *args: Any) -> Any:
    """Call the driver, and return its one result, if it has any."""
    status, *results = function(*args)
    if status != cu.CUresult.CUDA_SUCCESS:
        raise CudaError(f"{function.__name__} failed with {status.name}.")
    return results[0] if results else None


class Context:
    """A device's primary context, which torch and Triton use too."""

    def __init__(self, index: int) -> None:
        torch.cuda.init()
        self.device = torch.device("cuda", index)
        self.index = index
        self._context = call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, index))
        self.enter()

    def enter(self) -> None:
        """Make the device current on this thread. torch alone binds no context if the index does not change."""
        call(cu.cuCtxSetCurrent, self._context)
        torch.cuda.set_device(self.index)
