"""Looking at a distributed tensor involves no other rank."""

import contextlib
import importlib.util
import io

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor.debug import CommDebugMode

import toro
from tests.distributed.ranks import on_ranks
from toro import DeviceError, Tensor

WHOLE = torch.arange(6.0).reshape(3, 2)


def _shown(tensor):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert tensor.show("t") is tensor
    return out.getvalue()


@on_ranks(2)
def test_one_rank_looks_while_the_other_goes_on():
    rows, copies = Tensor(WHOLE).shard(0).with_grad(), Tensor(WHOLE).replicate()
    total, lopsided, late = rows.sum(), Tensor(WHOLE[:1]).shard(0), rows.detach().cumsum(0)
    total.backward()
    labels = Tensor([0, 1, 7]).shard(0)
    of_the_whole = [Tensor.stats, Tensor.summarize]
    if importlib.util.find_spec("matplotlib"):
        from matplotlib.figure import Figure

        plots = (Tensor.plot, Tensor.plot_hist, Tensor.plot_image)
        of_the_whole += [lambda t, plot=plot: plot(t, Figure().subplots()) for plot in plots]
    # A collective here would meet rank 0's `unshard` below, and hang or give the wrong values.
    if dist.get_rank() == 1:
        assert repr(rows) == (
            "Tensor f32[3, 2]: sharded on axis 0 over 2 ranks, rank 1 holds [1, 2], range [4, 5], mean 4.5,"
            " std 0.7071, tracked, has grad\n[[4., 5.]]"
        )
        assert repr(copies) == repr(Tensor(WHOLE)).replace(": ", ": replicated over 2 ranks, ", 1)
        assert repr(total).startswith("Tensor f32[]: a pending sum over 2 ranks, no values on this rank")
        assert repr(lopsided).endswith("rank 1 holds [0, 2], empty")
        for tensor in (rows, copies, total, lopsided, late, rows.grad):
            assert f"{tensor}" == str(tensor) == repr(tensor)
            assert _shown(tensor) == f"t = {tensor!r}\n"
            assert "over 2 ranks" in tensor._repr_html_()
            assert "unreadable" not in repr(tensor)
        for look in of_the_whole:
            look(copies)
            for tensor in (rows, total):
                with pytest.raises(DeviceError, match=r"\.unshard\(\) first, on every rank"):
                    look(tensor)
        assert copies.stats() == (0, 5, 2.5, pytest.approx(WHOLE.std().item()), 6, 0, 0, 0)
        assert "Sum" in str(total.grad_graph())
        assert toro.grad_report({"w": copies}, {"w": copies}).rows[0].norm == pytest.approx(55**0.5)
        with pytest.raises(DeviceError, match=r"grad_report: .* sharded on axis 0"):
            toro.grad_report({"w": rows}, {"w": rows})
        # Nor does explaining a mistake that only this rank meets.
        with pytest.raises(IndexError, match="out of bounds"):
            rows.cross_entropy(labels, reduction="sum")
    assert torch.equal(rows.unshard().raw, WHOLE)


@on_ranks(2)
def test_watching_adds_no_collective():
    def step():
        weight = Tensor(WHOLE.T).replicate().with_grad()
        with CommDebugMode() as mode:
            rows.mm(weight).relu().sum().backward()
        return mode.get_total_counts(), weight.grad.unshard().raw

    rows = Tensor(WHOLE).shard(0)
    count, gradient = step()
    with toro.watch() if dist.get_rank() else contextlib.nullcontext() as watched:
        watched_count, watched_gradient = step()
    assert watched_count == count
    assert torch.equal(watched_gradient, gradient)
    assert watched is None or "relu" in str(watched)
