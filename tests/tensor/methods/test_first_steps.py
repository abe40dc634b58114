"""The calls that a newcomer makes first, with dtypes and devices given by position."""

import torch
from torch.testing import assert_close

from toro import F16, F32, Cpu, I, S, Tensor


def test_factories_and_operators():
    z = Tensor.zeros([2, 3], F32, Cpu)
    f = Tensor.full([2, 3], 3.14, F32, Cpu)
    zero, pi = torch.zeros(2, 3), torch.full([2, 3], 3.14)
    pairs = [
        (Tensor.arange(1.0, 10.0, F32, Cpu), torch.arange(1.0, 10.0)),
        (Tensor.of_array([[1.0, 2.0], [3.0, 4.0]], Cpu), torch.tensor([[1.0, 2.0], [3.0, 4.0]])),
        (Tensor.of_list([[0, 1], [1, 0]], Cpu), torch.tensor([[0, 1], [1, 0]])),
        (Tensor.cat([z, f], 0), torch.cat([zero, pi])),
        (Tensor.stack([z, f], 0), torch.stack([zero, pi])),
        (Tensor.where(z > f, z, f), pi),
        (z + f, pi),
        (z * 2.0, zero),
        (-z, zero),
        (z == f, zero == pi),
        (z <= f, zero <= pi),
    ]
    for ours, theirs in pairs:
        assert_close(ours.raw, theirs)


def test_shapes_indices_and_conversions(device):
    t = Tensor.randn([2, 3, 4], F32, Cpu)
    pairs = [
        (t.reshape([6, 4]), t.raw.reshape(6, 4)),
        (t.transpose(0, 2), t.raw.transpose(0, 2)),
        (t.permute([2, 0, 1]), t.raw.permute(2, 0, 1)),
        (t.flatten(1, -1), t.raw.flatten(1)),
        (t[1, 2], t.raw[1, 2]),
        (t[0:2], t.raw),
        (t.at([I(1), S(0, 3)]), t.raw[1]),
        (t.to_dtype(F16), t.raw.half()),
        (t.detach().to_device(device), t.raw.to(device)),
    ]
    for ours, theirs in pairs:
        assert_close(ours.raw, theirs)
    assert t[0, 0, 0].item() == t.raw[0, 0, 0].item()


def test_a_gradient_and_a_file(tmp_path):
    w, x = Tensor.randn([3, 1], F32, Cpu).with_grad(), Tensor.randn([4, 3], F32, Cpu)
    loss = x.matmul(w).relu().mean_all()
    loss.backward()
    assert_close(w.grad.raw, x.raw.T @ (x.raw @ w.raw > 0).float() / 4)
    x.save(tmp_path / "weights.pt")
    assert_close(Tensor.load(tmp_path / "weights.pt").raw, x.raw)
