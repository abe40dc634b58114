from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from torch.profiler import profile

from tests.display.oddities import INF, NAN
from toro import Tensor, ToroError


def _assert_matches_numpy(found, array):
    finite = array[np.isfinite(array)].astype(np.float64)
    counts = (array.size, np.isnan(array).sum(), np.isposinf(array).sum(), np.isneginf(array).sum())
    assert (found.numel, found.nan, found.posinf, found.neginf) == counts
    if not finite.size:
        assert found[:4] == (None,) * 4
        return
    slack = np.abs(finite).max() * 1e-13
    assert (found.min, found.max) == (finite.min(), finite.max())
    assert found.mean == pytest.approx(finite.mean(), rel=1e-12, abs=slack)
    assert found.std == (pytest.approx(finite.std(ddof=1), rel=1e-12, abs=slack) if finite.size > 1 else None)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(arrays(st.sampled_from(["f2", "f4", "i1", "i4", "u1"]), array_shapes(min_dims=0, min_side=0)))
def test_statistics_are_numpys_over_the_finite_values(array):
    _assert_matches_numpy(Tensor(array).stats(), array)


@pytest.mark.parametrize("view", [lambda x: x, torch.t, lambda x: x[::3, 1::2], lambda x: x[7].expand(9, -1)])
def test_a_large_tensor_counts_every_value_whatever_its_strides(view, device):
    x = torch.randn(700, 1001, device=device) + 1000
    x[0, 1], x[7, 3], x[699, 999] = NAN, -INF, INF
    _assert_matches_numpy(Tensor(view(x)).stats(), view(x).cpu().numpy())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_largest_values_do_not_overflow(dtype):
    top = torch.finfo(dtype).max
    found = Tensor(torch.tensor([top, top, top, 0], dtype=dtype)).stats()
    assert (found.mean, found.std) == (pytest.approx(top * 0.75), pytest.approx(top / 2))


def test_the_range_of_integers_is_not_rounded():
    values = [2**63 - 1, 2**63 - 3, -(2**62) - 1]
    found = Tensor(values).stats()
    assert (found.min, found.max) == (min(values), max(values))
    assert found.mean == pytest.approx(float(Fraction(sum(values), 3)))
    assert Tensor(torch.tensor([2**64 - 1, 1], dtype=torch.uint64)).stats().max == 2**64 - 1


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("sparse", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_a_sparse_tensor_counts_its_zeros(sparse):
    dense = torch.randn(6, 7).relu()
    _assert_matches_numpy(Tensor(sparse(dense)).stats(), dense.numpy())


def test_repeated_sparse_entries_are_summed():
    found = Tensor(torch.sparse_coo_tensor([[0, 0]], [2.0, 3.0], (2,))).stats()
    assert (found.min, found.max, found.mean) == (0, 5, 2.5)


def test_complex_values_count_by_magnitude():
    assert Tensor([3 + 4j, 1j]).stats()[:3] == (1, 5, 3)


def test_a_tensor_without_values_says_so():
    with pytest.raises(ToroError, match=r"stats: f32\[2\] on meta is a meta tensor"):
        Tensor.ones(2, "meta").stats()


@pytest.mark.parametrize("look", [repr, Tensor._repr_html_])
def test_looking_takes_little_memory(look):
    x = Tensor.randn(2000, 4000).half().t()
    x[5, 5] = NAN
    with profile(profile_memory=True) as profiler:
        look(x)
    assert 0 < max(event.self_cpu_memory_usage for event in profiler.events()) < x.raw.nbytes / 4
