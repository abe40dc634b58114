"""shard, replicate and unshard, and chains on what they give."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing import assert_close

import toro
from tests.distributed.ranks import on_ranks
from toro import A, DeviceError, I, S, ShapeError, Tensor, ToroError

WHOLE = torch.arange(15.0).reshape(5, 3)


@pytest.mark.parametrize("use", [lambda t: t.shard(0), Tensor.replicate, Tensor.unshard])
def test_outside_a_group_the_error_says_how_to_start_one(use):
    with pytest.raises(ToroError, match=r"no process group.*init_process_group.*torchrun") as caught:
        use(Tensor(WHOLE))
    assert isinstance(caught.value, RuntimeError)


@on_ranks(2)
def test_each_rank_gets_its_part_of_the_first_ranks_values():
    rank = dist.get_rank()
    mine = Tensor(WHOLE + 100 * rank)
    for dim in (0, 1, -1):
        spread = mine.shard(dim)
        assert (type(spread.raw), spread.shape) == (DTensor, WHOLE.shape)
        assert torch.equal(spread.raw.to_local(), WHOLE.chunk(2, dim)[rank])
        assert type(spread.unshard().raw) is torch.Tensor
        assert torch.equal(spread.unshard().raw, WHOLE)
    copies = mine.replicate()
    assert torch.equal(copies.raw.to_local(), WHOLE)
    copies.add_(1)
    mine.shard(0).add_(1)
    assert torch.equal(mine.raw, WHOLE + 100 * rank)
    assert mine.unshard() is mine

    assert torch.equal(mine.shard(0).shard(1).raw.to_local(), WHOLE.chunk(2, 1)[rank])
    assert torch.equal(mine.shard(0).replicate().raw.to_local(), WHOLE)
    odd = torch.complex(WHOLE, WHOLE + 1)
    for values in (
        WHOLE.T,
        WHOLE[:1],
        WHOLE[:0],
        WHOLE[0].expand(4, 3),
        WHOLE > 3,
        odd.conj(),
        odd.conj().imag,
    ):
        assert torch.equal(Tensor(values).shard(0).unshard().raw, values)
        assert torch.equal(Tensor(values).replicate().unshard().raw, values)
    assert Tensor(WHOLE.to("meta")).shard(0).raw.to_local().shape == WHOLE.chunk(2)[rank].shape


CHAINS = [
    (lambda x, w: x.matmul(w).gelu().softmax(1), lambda x, w: torch.nn.functional.gelu(x @ w).softmax(1)),
    (lambda x, w: (2 - x * x).mean(0, True) @ w, lambda x, w: (2 - x * x).mean(0, True) @ w),
    (lambda x, w: x.linear(w.T).sqr().mean_all(), lambda x, w: (x @ w).square().mean()),
    (lambda x, w: x.layer_norm().mm(w), lambda x, w: torch.nn.functional.layer_norm(x, [3]) @ w),
    (lambda x, w: x.mm(w).at(S(1, 4), I(0)), lambda x, w: (x @ w)[1:4, 0]),
    (lambda x, w: x.cat_with(x, dim=1).sum(1) * w.sum(), lambda x, w: 2 * x.sum(1) * w.sum()),
    (lambda x, w: x.residual(Tensor.tanh).mm(w).amax(1), lambda x, w: ((x + x.tanh()) @ w).amax(1)),
    (lambda x, w: x.mm(w).rearrange("a b -> b a"), lambda x, w: (x @ w).T),
]
if torch.__version__ >= "2.13":  # older releases cannot flip a DTensor
    CHAINS.append((lambda x, w: x.mm(w)[::-2].at(A, I(1)), lambda x, w: (x @ w).flip(0)[::2, 1]))


@on_ranks(2)
def test_chains_and_their_gradients_equal_those_of_one_process():
    x, w = torch.randn(6, 3, dtype=torch.float64), torch.randn(3, 4, dtype=torch.float64)
    for ours, theirs in CHAINS:
        leaves = [x.clone().requires_grad_(), w.clone().requires_grad_()]
        expected = theirs(*leaves)
        gradients = torch.autograd.grad(expected.sin().sum(), leaves)
        # Tracked before they are spread, and after.
        before = [Tensor(x).with_grad(), Tensor(w).with_grad()]
        after = [Tensor(x).shard(0).with_grad(), Tensor(w).replicate().with_grad()]
        for tracked, operands in ((before, (before[0].shard(0), before[1].replicate())), (after, after)):
            result = ours(*operands).unshard()
            assert_close(result.raw, expected)
            result.sin().sum().backward()
            assert_close([leaf.grad.unshard().raw for leaf in tracked], gradients)

    spread = Tensor(x).shard(0).with_grad()
    assert_close(spread.pow(3).sum().grad_wrt(spread).unshard().raw, 3 * x**2)
    assert_close(toro.grad(lambda t: t.pow(3).sum())(spread).unshard().raw, 3 * x**2)
    for point, f in ((Tensor(x), lambda t: t.shard(0).sum()), (spread, lambda t: t.unshard().sum())):
        with pytest.raises(toro.GradError, match="cannot run inside a transform"):
            point.grad_of(f)


@on_ranks(2)
def test_a_write_lands_or_is_refused():
    rows, row = Tensor(WHOLE).shard(0), Tensor([7.0, 8.0, 9.0]).replicate()
    for index in (4, slice(1, 3), slice(None, None, -1), (..., 0, slice(None))):
        with pytest.raises(DeviceError, match="cannot write to a part of axis 0"):
            rows[index] = row
    with pytest.raises(DeviceError, match="cannot write to a part of axis 0"):
        rows.set_at([I(4)], row)
    rows[:, :2] = row[:2]
    assert rows.unshard().tolist() == [[7, 8, last] for last in WHOLE[:, 2].tolist()]
    assert Tensor(WHOLE).shard(1).set_at([I(4)], row).unshard().tolist() == [*WHOLE[:4].tolist(), [7, 8, 9]]


@on_ranks(2)
def test_a_compiled_chain_may_shard():
    chain = torch.compile(lambda x: x.shard(0).sin().sum(0).unshard(), backend="eager")
    assert_close(chain(Tensor(WHOLE)).raw, WHOLE.sin().sum(0))


@on_ranks(2)
def test_a_number_is_the_whole_or_is_refused():
    total = Tensor(WHOLE).shard(0).sum()
    for read in (Tensor.item, float, int, bool, Tensor.tolist, Tensor.to_numpy, "{:.1f}".format):
        with pytest.raises(DeviceError, match=r"f32\[\] is a pending sum over 2 ranks.*\.unshard\(\)"):
            read(total)
        assert read(total.unshard()) == read(total.replicate()) == read(Tensor(105.0))
    assert Tensor(WHOLE).replicate().tolist() == WHOLE.tolist()
    assert Tensor(WHOLE).replicate().fingerprint() == Tensor(WHOLE).fingerprint()
    with pytest.raises(DeviceError, match="sharded on axis 0"):
        Tensor(WHOLE).shard(0).fingerprint()


@on_ranks(2)
def test_mistakes_are_named_on_every_rank():
    whole, spread = Tensor(WHOLE), Tensor(WHOLE).shard(0)
    for kind, message, mistake in [
        (ShapeError, r"shard: f32\[5, 3\] has no axis 2", lambda: whole.shard(2)),
        (ShapeError, r"no axis 0. Use .replicate", lambda: whole.sum().shard(0)),
        (TypeError, "dim is the number of an axis", lambda: whole.shard(None)),
        (TypeError, "DeviceMesh, not list", lambda: whole.replicate([0, 1])),
        (TypeError, "Only dense", lambda: whole.to_sparse().shard(0)),
        (
            ShapeError,
            r"f32\[4, 3\] along axis 0, and rank 1 gave f32\[5",
            lambda: whole[: 4 + dist.get_rank()].shard(0),
        ),
        (ShapeError, "along axis 0, and rank 1 .* along axis 1", lambda: whole.shard(dist.get_rank())),
        (
            DeviceError,
            r"add: .* is not distributed.\nUse .replicate\(\) on the right",
            lambda: spread + whole,
        ),
        (DeviceError, r"Tensor\(positions\).replicate", lambda: spread[[0, 4]]),
        (ShapeError, "inner sizes differ", lambda: spread @ spread),
    ]:
        with pytest.raises(kind, match=message) as caught:
            mistake()
        assert isinstance(caught.value, ToroError)
    # The cures work, and the ranks are still in step.
    assert torch.equal((spread + whole.replicate()).unshard().raw, 2 * WHOLE)
    assert torch.equal(spread[Tensor([0, 4]).replicate()].unshard().raw, WHOLE[[0, 4]])


@on_ranks(4)
def test_other_meshes():
    rank, values = dist.get_rank(), torch.arange(24.0).reshape(8, 3)
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("across", "within"))
    assert torch.equal(Tensor(values).shard(0, grid).raw.to_local(), values.chunk(4)[rank])
    assert Tensor(values).replicate(grid).raw.placements == (Replicate(), Replicate())
    rows = Tensor(values).shard(0, grid["within"])
    assert torch.equal(rows.raw.to_local(), values.chunk(2)[rank % 2])
    assert rows.shard(1).raw.placements == (Shard(1),)
    with pytest.raises(DeviceError, match=r"\.unshard\(\) first"):
        rows.shard(0, grid)
    with pytest.raises(ShapeError, match="rank 3 gave"):
        Tensor(values[: 8 - (rank == 3)]).shard(0, grid)

    some = Tensor(values).shard(0, DeviceMesh("cpu", [0, 1]))
    if rank < 2:
        assert torch.equal(some.unshard().raw, values)
    else:
        assert repr(some).endswith("no values on this rank")
        with pytest.raises(DeviceError, match="this rank is not one of them"):
            some.unshard()
