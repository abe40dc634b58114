"""Tensors of every kind that torch has, for the display to cope with."""

import warnings

import torch

NAN, INF = float("nan"), float("inf")
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.uint16, torch.uint32, torch.uint64]
DTYPES += [torch.float16, torch.bfloat16, torch.float64, torch.complex64, torch.complex128]
DTYPES += [torch.float8_e4m3fn, torch.float8_e5m2]


def _changed_view():
    base = torch.ones(4, requires_grad=True).clone()
    with torch.no_grad():
        view = base[:2]
    base.mul_(2)
    return view


def _made_in_inference():
    with torch.inference_mode():
        return torch.ones(3).cumsum(0)


def _build():
    grid = torch.arange(12.0).reshape(3, 4)
    return {
        **{str(dtype): grid.to(dtype) for dtype in DTYPES},
        **{f"0-d {dtype}": torch.tensor(1.0).to(dtype) for dtype in DTYPES},
        "empty": torch.zeros(0),
        "empty matrix": torch.zeros(0, 3),
        "one value": torch.ones(1, 1),
        "all NaN": torch.full([3, 3], NAN),
        "infinities": torch.tensor([INF, -INF, NAN, 1.0]),
        "huge": torch.tensor([1.7e308, -1.7e308, 1e308], dtype=torch.float64),
        "tiny": torch.tensor([5e-324, 1e-320], dtype=torch.float64),
        "int64 limits": torch.tensor([-(2**63), 2**63 - 1]),
        "rank 12": torch.arange(4096.0).reshape([2] * 12),
        "expanded": torch.arange(3.0).expand(10**6, 10**6, 3),
        "conjugate": (grid * 1j).conj(),
        "negated": (grid * 1j).conj().imag,
        "coo": grid.to_sparse(),
        "hybrid": grid.to_sparse(1),
        "csr": grid.to_sparse_csr(),
        "bsc": grid.to_sparse_bsc((1, 2)),
        "vast sparse": torch.sparse_coo_tensor([[5], [7]], [2.0], (10**9, 10**9)),
        "sparse with no entries": torch.zeros(3, 3).to_sparse(),
        "meta": grid.to("meta"),
        "nested": torch.nested.nested_tensor([grid, grid[:1]]),
        "jagged": torch.nested.nested_tensor([grid, grid[:1]], layout=torch.jagged),
        "quantized": torch.quantize_per_tensor(grid, 0.5, 0, torch.quint8),
        "parameter": torch.nn.Parameter(grid),
        "lazy": torch.nn.UninitializedParameter(),
        "changed view": _changed_view(),
        "inference": _made_in_inference(),
        "bits": torch.zeros(4, dtype=torch.uint8).view(torch.bits8),
    }


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    ODD = _build()
