"""Contracts and layout under torch.compile."""

import dataclasses
from typing import Annotated

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from toro import F32, Shape, ShapeError, Tensor, checked

ROWS = Shape("b", "d", dtype="float")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@checked
@dataclasses.dataclass
class Weights:
    w: Annotated[Tensor, Shape("d", "e")]
    b: Annotated[Tensor, Shape("e")] | None = None


@checked
def layer(
    x: Annotated[Tensor, ROWS],
    weights: Weights,
    *extras: list[Annotated[torch.Tensor, Shape("2*b")] | Annotated[torch.Tensor, Shape("b", "e+1")]],
) -> tuple[Annotated[Tensor, Shape("b", "e", dtype=F32)], int]:
    return x.matmul(weights.w).relu(), 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_checked_compiles_to_one_graph_with_its_gradients(dynamic):
    counter = CompileCounter()
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=dynamic)
    for b in (6, 7, 9):
        x, w = torch.randn(b, 3), torch.randn(3, 4, requires_grad=True)
        result, _ = compiled(Tensor(x), Weights(Tensor(w)), [torch.ones(2 * b), torch.ones(b, 5)])
        expected = (x @ w).relu()
        torch.testing.assert_close(
            torch.autograd.grad(result.raw.sum(), w), torch.autograd.grad(expected.sum(), w)
        )
    assert counter.frame_count == (1 if dynamic else 3)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_function_still_refuses(dynamic):
    compiled = torch.compile(layer, backend="eager", dynamic=dynamic)
    weights = Weights(Tensor.ones(3, 4))
    assert compiled(Tensor.ones(2, 3), weights, [torch.ones(4)])[0].shape == (2, 4)
    with pytest.raises(ShapeError, match=r"extras\[0\]\[0\]"):
        compiled(Tensor.ones(2, 3), weights, [torch.ones(5)])


def test_a_dataclass_is_checked_inside_a_graph():
    compiled = torch.compile(lambda w, b: Weights(w, b).w + 1, backend="eager", fullgraph=True)
    assert compiled(Tensor.ones(1, 2), Tensor.ones(2)).tolist() == [[2.0, 2.0]]


def test_many_checked_functions_do_not_share_a_recompile_limit():
    for n in range(12):

        @checked
        def f(x: Annotated[Tensor, Shape(n)]):
            return x + 1

        assert torch.compile(f, backend="eager", fullgraph=True)(Tensor.zeros(n)).tolist() == [1.0] * n


@checked
def ahead(x: "Later") -> "Later":
    return x * 2


Later = Annotated[Tensor, Shape(2)]


def test_the_first_call_may_be_a_compiled_one():
    assert torch.compile(ahead, backend="eager", fullgraph=True)(Tensor.ones(2)).tolist() == [2.0, 2.0]


@pytest.mark.parametrize("dynamic", [False, True])
def test_expect_compiles_without_fixing_the_sizes(dynamic):
    def f(x, y):
        x.expect(ROWS).expect("b", ..., "2*h", dtype=F32, b=y.shape[0]).expect(y.shape[0], None)
        return x.expect(y.shape) + y

    counter = CompileCounter()
    compiled = torch.compile(f, backend=counter, fullgraph=True, dynamic=dynamic)
    for b in (3, 5):
        assert compiled(Tensor.ones(b, 4), Tensor.ones(b, 4)).sum().item() == 8 * b
    assert counter.frame_count == (1 if dynamic else 2)


def test_a_shape_can_be_written_inside_a_graph():
    def f(x):
        return x.expect(Shape("n", 3)) + Tensor.ones(Shape(2, 3))

    assert torch.compile(f, backend="eager", fullgraph=True)(Tensor.ones(2, 3)).sum().item() == 12


def test_layout_compiles():
    def f(x):
        y = (x + Tensor.ones(2, 3, order="F") + x.zeros_like(order="F")).astype(torch.float64).to_order("F")
        return y, y.order, y.strides, Tensor.of_buffer(x.flatten(), [2, 2], start=1)

    y, order, strides, view = torch.compile(f, backend="eager", fullgraph=True)(Tensor.arange(6.0).view(2, 3))
    assert (y.tolist(), order, strides) == ([[1, 2, 3], [4, 5, 6]], "F", (1, 2))
    assert view.tolist() == [[1, 2], [3, 4]]


def test_with_strides_compiles():
    windows = torch.compile(lambda x: x.with_strides([1, 1]) * 2, backend="aot_eager", fullgraph=True)
    x = Tensor.arange(4.0).view(2, 2).with_grad()
    result = windows(x)
    result.sum().backward()
    assert (result.tolist(), x.grad.tolist()) == ([[0, 2], [2, 4]], [[2, 4], [2, 0]])


def test_export_keeps_a_dynamic_axis_through_the_checks():
    class Net(torch.nn.Module):
        @checked
        def forward(self, x: Annotated[torch.Tensor, Shape("b", 3)]) -> Annotated[torch.Tensor, Shape("b")]:
            return Tensor(x).expect(x.shape[0], 3).sum(1).raw

    program = torch.export.export(Net(), (torch.ones(4, 3),), dynamic_shapes=({0: torch.export.Dim("b")},))
    assert program.module()(torch.ones(6, 3)).tolist() == [3.0] * 6
