import hashlib
import math
import os
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch

from toro import Tensor, ToroError


@pytest.mark.parametrize(
    "name", ["bool", "uint8", "int16", "uint64", "float16", "float32", "float64", "complex64"]
)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (3, 70_000)])
def test_it_is_the_sha256_that_the_manual_defines(name, shape):
    a = np.asarray(np.random.default_rng(0).integers(0, 5, shape)).astype(name)
    header = f"{name}[{','.join(map(str, shape))}]"
    assert Tensor(a).fingerprint() == hashlib.sha256(header.encode() + a.tobytes()).hexdigest()


def test_zeros_and_nans_have_fixed_bytes():
    expected = hashlib.sha256(b"float32[3]" + bytes(4) + b"\xff" * 4 + struct.pack("<f", -1.0)).hexdigest()
    x = Tensor([-0.0, math.nan, -1.0])
    assert x.fingerprint() == expected
    assert repr(x.tolist()) == "[-0.0, nan, -1.0]"


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu"])
def test_bit_patterns_share_a_fingerprint_only_if_they_are_one_value(name):
    values = torch.arange(256, dtype=torch.uint8).view(getattr(torch, name))
    pairs = {(repr(value.item() + 0.0), Tensor(value).fingerprint()) for value in values}
    assert len(pairs) == len({value for value, _ in pairs}) == len({digest for _, digest in pairs})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.complex64])
def test_signs_of_zero_and_nan_do_not_count(dtype):
    x = Tensor([0.0, math.nan], dtype)
    assert x.fingerprint() == (-x).fingerprint() != x.flip(0).fingerprint()


def test_it_is_the_same_for_any_strides_layout_or_device(device):
    raw = torch.randn(300, 400).relu()
    spaced = torch.zeros(301, 800)[1:, ::2].copy_(raw)
    forms = [raw.T.contiguous().T, spaced, raw.to(device), raw.to_sparse(), raw.to_sparse_csr()]
    forms += [torch.nn.Parameter(raw), torch.complex(raw, -raw).conj().imag]
    assert {Tensor(form).fingerprint() for form in forms} == {Tensor(raw).fingerprint()}
    assert Tensor([1j]).conj().fingerprint() == Tensor([-1j]).fingerprint()
    assert Tensor([2]).expand(5).fingerprint() == Tensor([2] * 5).fingerprint()
    assert Tensor([0, 2], torch.uint8).view(torch.bool).fingerprint() == Tensor([False, True]).fingerprint()


def test_dtype_shape_and_any_value_change_it():
    x = Tensor.zeros(100_000)
    others = [x.view(torch.int32), x[None], x.view(2, -1), x[1:], x.set_at(-1, 1e-45), x[:0], x[:0, None]]
    assert len({t.fingerprint() for t in [x, *others]}) == 8


def test_it_is_the_same_in_another_process():
    code = "import toro; print(toro.Tensor([1.5, 2]).fingerprint(), end='')"
    other = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "7"}, text=True
    )
    assert other == Tensor([1.5, 2]).fingerprint()


def test_it_leaves_the_tensor_free_to_grow():
    x = Tensor([1, 2])
    x.fingerprint()
    assert x.resize_(100)[:2].tolist() == [1, 2]


def test_a_tensor_without_values_has_none():
    with pytest.raises(ToroError, match=r"fingerprint: f32\[2\] on meta has no values"):
        Tensor.zeros(2, "meta").fingerprint()
