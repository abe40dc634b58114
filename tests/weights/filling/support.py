"""Small models, and loads that must be refused."""

import ast
import copy
import re
from collections import OrderedDict

import pytest
from torch import nn

import toro
from tests.storage.support import same


def network(classes=2):
    return nn.Sequential(
        OrderedDict(body=nn.Linear(3, 4), norm=nn.BatchNorm1d(4), head=nn.Linear(4, classes))
    )


def tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    return model


def refused(model, source, kind, match, **options):
    """The error of a load that must change nothing."""
    state = model.state_dict if isinstance(model, nn.Module) else lambda: toro.unwrap(model)
    before = copy.deepcopy(state())
    with pytest.raises(kind, match=match) as caught:
        toro.load_into(model, source, **options)
    assert same(state(), before)
    return caught.value


def pasted(error):
    """The arguments that an error says to pass."""
    return {
        name: ast.literal_eval(text) for name, text in re.findall(r"(rename|ignore)=([{\[].*)", str(error))
    }
