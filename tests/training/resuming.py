"""A small training run in which the optimizer, the schedule and each random generator all matter."""

import random

import numpy as np
import torch
from torch import nn


def set_up(seed, width=8):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    model = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.5), nn.Linear(width, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [4, 13], gamma=0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(steps, model, optimizer, scheduler):
    for _ in range(steps):
        x = torch.randn(16, 4) * random.gauss(1, 0.1) + np.random.randn()
        optimizer.zero_grad()
        (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        scheduler.step()
