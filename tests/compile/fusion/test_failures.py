import io
import sys
import traceback
import warnings

import pytest
import torch

import toro
from toro import Tensor, ToroError

MISTAKES = {
    "product": lambda x: x.exp() @ Tensor.ones(4, 2),
    "broadcast": lambda x: x + Tensor.ones(2),
    "reshape": lambda x: x.reshape(4, 2),
    "axis": lambda x: x.sum(5),
    "index": lambda x: x[7],
    "contract": lambda x: x.expect("b", 4),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_raises_the_eager_error_and_nothing_else(name, counter, capfd, recwarn):
    x = Tensor.ones(2, 3)
    with pytest.raises(ToroError) as eager:
        MISTAKES[name](x)
    with pytest.raises(ToroError) as fused:
        x.fused(MISTAKES[name])
    assert (type(fused.value), str(fused.value)) == (type(eager.value), str(eager.value))
    assert "_dynamo" not in "".join(traceback.format_exception(fused.value))
    assert capfd.readouterr().err == ""
    assert [str(w.message) for w in recwarn if w.category in (UserWarning, RuntimeWarning)] == []


def test_a_function_is_still_fused_after_a_mistake(counter):
    add = toro.compile(lambda x: x + Tensor.ones(3))
    with pytest.raises(toro.ShapeError):
        add(Tensor.ones(2))
    assert add(Tensor.ones(3)).tolist() == [2, 2, 2]
    assert counter.frame_count == 1
    with pytest.raises(toro.ShapeError):
        add(Tensor.ones(2))


def test_the_users_own_error_comes_through_after_one_pass(counter):
    def fail(x):
        x.add_(1)
        raise KeyError("mine")

    x = Tensor.zeros(1)
    with pytest.raises(KeyError, match="mine"):
        x.fused(fail)
    assert x.tolist() == [1]


def _branching(x):
    x.add_(1)
    return x * 2 if x.sum() > 1 else -x


def test_what_cannot_be_traced_warns_once_with_its_line_and_runs_eagerly(counter):
    x = Tensor.zeros(1)
    line = _branching.__code__.co_firstlineno + 2
    with pytest.warns(
        RuntimeWarning, match=rf"_branching does not compile: .*the values .*test_failures.py, line {line}"
    ) as seen:
        assert [x.fused(_branching).item() for _ in range(3)] == [-1, 4, 6]
    assert [w.filename for w in seen if w.category is RuntimeWarning] == [__file__]


def test_fullgraph_turns_the_warning_into_torchs_error(counter):
    x = Tensor.zeros(1)
    with pytest.raises(torch._dynamo.exc.TorchDynamoException):
        toro.compile(_branching, fullgraph=True)(x)


def test_past_torchs_limit_on_compilations_it_warns_and_stays_right(counter):
    with pytest.warns(RuntimeWarning, match="limit on compilations"):
        for rank in range(1, 12):
            assert Tensor.ones([1] * rank).fused(lambda x: x.sum() + x.rank).item() == 1 + rank


def test_a_backend_that_fails_is_named():
    def backend(graph, inputs):
        raise OSError("g++ kernel.cpp\nkernel.cpp:1:10: fatal error: Python.h: No such file or directory")

    with pytest.warns(RuntimeWarning, match="fatal error: Python.h: No such file"):
        assert toro.compile(lambda x: x + 1, backend=backend)(Tensor([1.0])).tolist() == [2]


def test_without_a_cpp_compiler_it_warns_once_and_runs_eagerly(tmp_path):
    from torch._inductor import config

    w = Tensor([1.0, 2.0]).with_grad()
    with config.patch({"cpp.cxx": (str(tmp_path / "no-g++"),)}), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(2):
            w.fused(lambda x: x.sqr()).fused(lambda x: x.sum()).backward()
    (message,) = [str(w.message) for w in seen if w.category is RuntimeWarning]
    assert "no working C++ compiler" in message and "no-g++" in message
    assert w.grad.tolist() == [4, 8]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_hears_of_the_first_compilation(is_terminal, counter, monkeypatch):
    def double(x):
        return x * 2

    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    for _ in range(3):
        Tensor.ones(2).fused(double)
    assert stream.getvalue() == "toro: compiling double, which may take a while.\n" * is_terminal
