import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from toro import DTypeError, FormatError, Tensor, ToroError

TensorProto = pytest.importorskip("tensorboard.compat.proto.tensor_pb2").TensorProto
tensor_util = pytest.importorskip("tensorboard.util.tensor_util")

FIXTURES = Path(__file__).parents[1] / "fixtures" / "proto"
FROM_TENSORFLOW = {
    "float_content": (torch.float32, [[0, 1, 2], [3, 4, 5]]),
    "float_repeated": (torch.float32, [[1.5, -2.5, -2.5], [-2.5, -2.5, -2.5]]),
    "double_scalar": (torch.float64, 0.1),
    "half_repeated": (torch.float16, [0.5, -2, -2, -2]),
    "bfloat16_repeated": (torch.bfloat16, [1.5, -3, -3]),
    "bool_list": (torch.bool, [True, False, True]),
    "complex_repeated": (torch.complex64, [1 + 2j, 3 - 4j, 3 - 4j]),
    "int8_repeated": (torch.int8, [[-7, -7], [-7, -7]]),
    "uint64_scalar": (torch.uint64, 2**64 - 1),
    "int64_empty": (torch.int64, []),
    "int32_runtime": (torch.int32, [[1, -2], [3, 4]]),
}
IN_NUMPY = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
)


def fixture(name):
    return (FIXTURES / f"{name}.pb").read_bytes()


def message(dtype, shape, **fields):
    return TensorProto(dtype=dtype, tensor_shape={"dim": [{"size": size} for size in shape]}, **fields)


@pytest.mark.parametrize("name", FROM_TENSORFLOW)
def test_tensorflows_messages_are_read(name):
    for form in (fixture(name), TensorProto.FromString(fixture(name))):
        x = Tensor.of_proto(form)
        assert (x.dtype, x.tolist()) == FROM_TENSORFLOW[name]


@pytest.mark.parametrize("name", ["float_content", "int32_runtime", "int64_empty"])
def test_what_is_written_is_tensorflows_byte_for_byte(name):
    dtype, values = FROM_TENSORFLOW[name]
    x = Tensor(values, dtype) if values else Tensor.zeros(0, 3, dtype)
    assert x.to_proto().SerializeToString() == fixture(name)


@pytest.mark.parametrize("name", IN_NUMPY.split())
@pytest.mark.parametrize("shape", [(), (1,), (2, 3)])
def test_tensorboard_reads_each_dtype(name, shape):
    a = np.arange(1, 1 + math.prod(shape)).reshape(shape).astype(name).T
    theirs = tensor_util.make_ndarray(Tensor(a).to_proto())
    assert (theirs.dtype, theirs.shape, theirs.tolist()) == (a.dtype, a.shape, a.tolist())


@pytest.mark.parametrize("name", [*IN_NUMPY.split()[1:], "bfloat16", "float8_e5m2", "float8_e4m3fn"])
def test_any_bits_come_back(name, device):
    octets = torch.randint(256, [4, 64], dtype=torch.uint8)
    back = Tensor.of_proto(Tensor(octets.to(device).view(getattr(torch, name))).to_proto())
    assert (back.dtype, back.view(torch.uint8).tolist()) == (getattr(torch, name), octets.tolist())


def test_views_and_tracked_tensors_are_written_by_value():
    big = torch.randn(1100, 1000, requires_grad=True).T
    for raw in (big, torch.tensor([1j]).conj(), torch.eye(3).to_sparse(), torch.ones(1).expand(4)):
        assert Tensor.of_proto(Tensor(raw).to_proto()).equal(raw.to_dense())


@pytest.mark.parametrize(
    ("dtype", "fields", "expected"),
    [
        ("DT_FLOAT", {}, [0, 0, 0]),
        ("DT_DOUBLE", {"double_val": [0.1, 0.2]}, [0.1, 0.2, 0.2]),
        ("DT_INT64", {"int64_val": [-(2**63), 2**63 - 1]}, [-(2**63), 2**63 - 1, 2**63 - 1]),
        ("DT_UINT16", {"int_val": [65535]}, [65535] * 3),
        ("DT_UINT32", {"uint32_val": [1, 2, 2**32 - 1]}, [1, 2, 2**32 - 1]),
        ("DT_BOOL", {"bool_val": [False, True]}, [False, True, True]),
        ("DT_COMPLEX128", {"dcomplex_val": [1, 2]}, [1 + 2j] * 3),
        ("DT_FLOAT8_E5M2", {"float8_val": b"\x3c\x40"}, [1, 2, 2]),
    ],
)
def test_the_last_listed_value_fills_the_shape(dtype, fields, expected):
    assert Tensor.of_proto(message(dtype, [3], **fields)).tolist() == expected


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (message("DT_FLOAT", [2], tensor_content=b"1234"), "takes 8 bytes, but it holds 4"),
        (message("DT_FLOAT", [1], float_val=[1, 2]), "takes 1 values, but float_val holds 2"),
        (message("DT_FLOAT", [1], double_val=[1]), "belong in float_val"),
        (message("DT_FLOAT", [-1]), "not fully known"),
        (TensorProto(dtype="DT_FLOAT", tensor_shape={"unknown_rank": True}), "not fully known"),
        (message("DT_INT8", [1], int_val=[300]), "holds 300"),
        (message("DT_COMPLEX64", [2], scomplex_val=[1, 2, 3]), "half of a complex number"),
        (fixture("float_content")[:-3], "cannot be parsed"),
        ("float_content.pb", "a str is neither"),
    ],
)
def test_a_damaged_message_is_refused(bad, cause):
    with pytest.raises(FormatError, match=cause):
        Tensor.of_proto(bad)


def test_what_one_side_cannot_hold_is_refused():
    with pytest.raises(DTypeError, match="DT_STRING"):
        Tensor.of_proto(fixture("string"))
    with pytest.raises(DTypeError, match="no such dtype"):
        Tensor.zeros(1, torch.complex32).to_proto()
    with pytest.raises(FormatError, match="2 GiB"):
        Tensor.zeros(1).expand(2**29).to_proto()


def test_without_tensorboard_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.tensor_pb2", None)
    for use in (Tensor([1]).to_proto, lambda: Tensor.of_proto(b"")):
        with pytest.raises(ImportError, match="`proto` extra") as caught:
            use()
        assert isinstance(caught.value, ToroError)
