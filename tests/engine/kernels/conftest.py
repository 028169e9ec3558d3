import pytest
import torch

from tests.engine.kernels.backends import BACKENDS


@pytest.fixture(params=["float32", "bfloat16", "float16"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(params=BACKENDS)
def backend(request, dtype):
    return BACKENDS[request.param](dtype)
