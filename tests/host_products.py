"""A pytest plugin that moves torch's matrix products to the CPU: racecheck does not survive cuBLAS on an H200."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "linear", "matmul"}


class HostProducts(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, kwargs = op.__name__.split(".")[0], kwargs or {}
        if name not in PRODUCTS or not args[0].is_cuda:
            return op(*args, **kwargs)
        out = args[0] if name == "addmm_" else kwargs.get("out")
        result = getattr(torch.ops.aten, name.rstrip("_"))(*(x.cpu().float() for x in args if torch.is_tensor(x)))
        return result.to(args[0]) if out is None else out.copy_(result)


@pytest.fixture(autouse=True)
def _host_products():
    with HostProducts():
        yield
