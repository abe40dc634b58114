"""A small run with a weight of each placement, in which the optimizer and each random generator matter."""

import random

import numpy as np
import torch
import torch.distributed as dist

import toro
from toro import F64, Tensor


def spread(tensor, dim=None):
    """Distribute `tensor` if there is a process group."""
    if not dist.is_initialized():
        return tensor
    return tensor.replicate() if dim is None else tensor.shard(dim)


def set_up(seed, optimizer=torch.optim.Adam, device="cpu", **options):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    layouts = {"rows": ([7, 4], 0), "columns": ([1, 7], 1), "bias": ([7], None), "scale": ([], None)}
    model = {
        name: spread(Tensor.randn(shape, F64, device), dim).with_grad()
        for name, (shape, dim) in layouts.items()
    }
    optimizer = optimizer(toro.parameters(model), lr=0.01, **options)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5], gamma=0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(steps, model, optimizer, scheduler):
    for _ in range(steps):
        x = Tensor.randn([12, 4], F64, model["bias"].device) * random.gauss(1, 0.1) + np.random.randn()
        y = spread(x, 0).linear(model["rows"], model["bias"]).tanh().linear(model["columns"]) * model["scale"]
        (y - spread(x.sum(1, keepdim=True), 0)).sqr().mean_all().minimize(optimizer)
        scheduler.step()


def collected(tree):
    """A copy of `tree` with whole, plain tensors."""

    def whole(tensor):
        return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()

    return torch.utils._pytree.tree_map_only(torch.Tensor, whole, toro.unwrap(tree))


def snapshot(model, optimizer, scheduler):
    return collected(
        {"model": model, "optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
    )
