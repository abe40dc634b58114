"""Small real networks in float64, and their curvature by finite differences in plain torch."""

import torch
import torch.nn.functional as F
from torch import nn

import toro


class Attending(nn.Module):
    """A language model with attention, layer norm, and an output layer tied to the embedding."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 4)
        self.block = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0, activation="gelu", batch_first=True)
        self.head = nn.Linear(4, 5, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.block(self.embed(ids)).mean(1))


def problem(name, device="cpu"):
    """`(module, inputs, labels)` for seven samples."""
    x = torch.randn(7, 3, dtype=torch.float64)
    if name == "attention":
        module, x = Attending(), torch.randint(5, (7, 3))
    else:
        middle = {
            "layer norm": nn.LayerNorm(4),
            "group norm": nn.GroupNorm(1, 4),
            "batch norm": nn.BatchNorm1d(4),
            "weight norm": nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        }[name]
        module = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), middle, nn.Tanh(), nn.Linear(4, 5))
    return module.to(device, torch.float64), x.to(device), torch.randint(5, (7,)).to(device)


def flat(tree):
    """The tensors of a dict, or the one tensor, as one torch vector."""
    tensors = toro.unwrap(tree)
    return torch.cat([t.reshape(-1) for t in (tensors.values() if isinstance(tensors, dict) else [tensors])])


def differences(f, x, step=1e-5):
    """The Jacobian of `f` at the vector `x`, by central differences, with the inputs along the last axis."""
    moves = step * torch.eye(len(x), dtype=x.dtype, device=x.device)
    return torch.stack([(f(x + move) - f(x - move)) / (2 * step) for move in moves], -1)


def as_function(module):
    """`(f, w)`, where `f(w, x)` runs the module on the flat vector `w`. Its buffers stay as they are."""
    named = dict(module.named_parameters())

    def f(w, x):
        parts = w.split([p.numel() for p in named.values()])
        params = {name: part.view_as(named[name]) for name, part in zip(named, parts, strict=True)}
        buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        return torch.func.functional_call(module, params | buffers, (x,))

    return f, flat(named).detach()


def dense_hessian(module, x, y):
    f, w = as_function(module)

    def gradient(w):
        return torch.autograd.grad(F.cross_entropy(f(w.requires_grad_(), x), y), w)[0]

    return differences(gradient, w)


def dense_jacobian(module, x):
    f, w = as_function(module)
    return differences(lambda w: f(w, x), w)


def dense_ggn(module, x):
    f, w = as_function(module)
    jacobian, p = dense_jacobian(module, x), f(w, x).softmax(-1)
    by_logits = p.diag_embed() - p[:, :, None] * p[:, None, :]
    return torch.einsum("nap,nab,nbq->pq", jacobian, by_logits, jacobian) / len(x)


def with_values(values, dtype=torch.float64, device="cpu"):
    """`(operator, matrix)` with these eigenvalues, in a random basis. The matrix is in float64."""
    values = torch.as_tensor(values, dtype=torch.float64)
    basis = torch.linalg.qr(torch.randn(len(values), len(values), dtype=torch.float64)).Q
    matrix = ((basis * values) @ basis.T).to(device)
    narrow = toro.wrap(matrix.to(dtype))
    return toro.hessian_operator(lambda w: w.dot(narrow @ w) / 2, narrow[0] * 0), matrix


def diagonal_operator(values):
    """An operator too large for a matrix."""
    return toro.hessian_operator(lambda w: (w.sqr() * values).sum() / 2, torch.zeros_like(values))
