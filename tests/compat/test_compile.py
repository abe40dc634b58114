import operator
import shutil
import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import toro
from toro import F32, A, I, S, T, Tensor

layer = torch.nn.Linear(4, 4)
ARRAY = torch.arange(4.0).numpy()


def _in_place(x, w):
    y = x * 1
    y += w
    y[0] = 2.0
    y[1:, [0, 2]] = w[0, 0]
    return y.mul_(2).relu_()


CHAINS = {
    "operators": lambda x, w: (2 - x * w / 3) ** 2 @ w.raw + (x > 0) - abs(-x) % 2,
    "network": lambda x, w: x.layer_norm(weight=w[0]).linear(w).gelu("tanh").dropout(0.1, False).softmax(-1),
    "reductions": lambda x, w: (
        x.sum(0) + x.mean(1, keepdim=True) + w.max(1).values + w.topk(2).values.std_all()
    ),
    "shapes": lambda x, w: x.reshape(2, 8).t().unsqueeze(0).expand(2, -1, -1).flatten(1).T.sum() * w.mT,
    "indexing": lambda x, w: x[1] + x[:, ::-1] + w[[1, 0, 2, 3]] + w[None, ..., 0],
    "cases": lambda x, w: x.at([I(1), S(0, 3)]) + w.set_at([A, I(0)], 1.0).at(T([0, 1]), S(1, 4)),
    "in place": _in_place,
    "combining": lambda x, w: Tensor.where(
        x > 0, Tensor.cat([x, w], 1)[:, 2:6], Tensor.stack([x, w])[0].where(w > 0, 1.0)
    ),
    "factories": lambda x, w: (
        x * w + Tensor.ones([4], F32) + Tensor.arange(4) * Tensor.eye(4) + Tensor([1.0, 2, 3, 4])
    ),
    "chaining": lambda x, w: (
        x.residual(Tensor.tanh).pipe(Tensor.mul, w).cat_with(w, dim=1).split_into(2, Tensor.add)
    ),
    "modules": lambda x, w: layer(x).through(layer) + torch.sin(w),
    "einops": lambda x, w: (x * w).rearrange("(a b) c -> a (b c)", a=2).reduce_axes("a b -> b", "sum"),
    "arrays": lambda x, w: x * ARRAY + w,
    "loss": lambda x, w: x.matmul(w).cross_entropy(x.argmax(1)) + x.mse_loss(w),
    "linear algebra": lambda x, w: (x.mm(x.T) + Tensor.eye(4)).solve(w).rfft().abs().vector_norm(),
    "containers": lambda x, w: {"rows": [row * len(x) for row in x], "pair": w.chunk(2)},
}


def _run(f, *inputs):
    inputs = [t.with_grad() for t in inputs]
    result = f(*inputs)
    leaves = torch.utils._pytree.tree_leaves(result, is_leaf=lambda value: isinstance(value, Tensor))
    assert {type(leaf) for leaf in leaves} == {Tensor}
    sum(leaf.sqr().sum() for leaf in leaves).backward()
    return toro.unwrap([result, [t.grad for t in inputs]])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_compiles_to_one_graph_once(name):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(CHAINS[name], fullgraph=True, backend=counter)
    for _ in range(2):
        x, w = Tensor.randn(4, 4), Tensor.randn(4, 4)
        assert_close(_run(compiled, x, w), _run(CHAINS[name], x, w))
    assert counter.frame_count == 1


OPERATORS = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift matmul".split()
OPERATORS += [f"i{name.rstrip('_')}" for name in OPERATORS] + "lt le gt ge eq ne getitem".split()


@pytest.mark.parametrize("wrapped", ["left", "right"])
@pytest.mark.parametrize("name", OPERATORS)
def test_a_compiled_operator_keeps_the_order_of_mixed_operands_and_writes_in_place(name, wrapped):
    a, b = torch.randint(1, 4, (4, 4)), torch.randint(1, 4, (4, 4))
    a = a.float() if name == "itruediv" else a
    ours, apply = a.clone(), getattr(operator, name)
    operands = (Tensor(ours), b) if wrapped == "left" else (ours, Tensor(b))
    result = torch.compile(lambda x, y: apply(x, y), fullgraph=True, backend="eager")(*operands)
    assert_close(toro.unwrap(result), apply(a, b))
    assert_close(ours, a)


FIRST_COMPILATION = """
import torch
from toro import Tensor

x = torch.arange(4.0).view(2, 2)
f = torch.compile(lambda t, k: {}, fullgraph=True, dynamic=True, backend="eager")
for k in (2, 3, 1):
    assert f({}, k).raw.equal(((x == k) * x) @ x)
"""


@pytest.mark.parametrize(
    ("body", "given"),
    [("((t == k) * t) @ t", "Tensor(x)"), ("((Tensor(t) == k) * Tensor(t)) @ Tensor(t)", "x")],
)
def test_matmul_and_equality_with_a_varying_number_are_right_from_the_first_compilation(body, given):
    done = subprocess.run(
        [sys.executable, "-c", FIRST_COMPILATION.format(body, given)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_a_static_combiner_on_an_instance_raises_when_compiled_too():
    with pytest.raises(TypeError, match="would leave x out"):
        torch.compile(lambda t: t.cat([t + 1]), backend="eager")(Tensor.ones(2))


def test_a_chain_compiles_for_any_batch_size():
    def chain(x):
        return x.reshape(x.shape[0], -1)[1:].softmax(1).sum(0) / len(x)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(chain, fullgraph=True, dynamic=True, backend=counter)
    for n in (5, 6, 7):
        x = Tensor.randn(n, 2, 3)
        assert_close(compiled(x).raw, chain(x).raw)
    assert counter.frame_count == 1


def test_a_chain_compiles_with_the_default_backend():
    if not shutil.which("g++") and not shutil.which("clang++"):
        pytest.skip("no C++ compiler")
    x, w = Tensor.randn(4, 4), Tensor.randn(4, 4)
    with toro.no_grad():
        assert_close(
            torch.compile(CHAINS["operators"], fullgraph=True)(x, w).raw, CHAINS["operators"](x, w).raw
        )
