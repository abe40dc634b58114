import re
from xml.etree import ElementTree

import pytest
import torch

import toro
from tests.weights.models import Tied
from toro import Weights

PARTS = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.out_proj", "mlp.fc", "layer_norm"]


@pytest.fixture(scope="module")
def large():
    names = [
        f"model.layers.{i}.{part}.{kind}" for i in range(100) for part in PARTS for kind in ("weight", "bias")
    ]
    return Weights({name: torch.randn(8, 8) for name in sorted(names)})


def parsed(thing):
    page = re.sub(r"<style>.*</style>", "", thing._repr_html_(), flags=re.DOTALL)
    return ElementTree.fromstring(page.replace("<details open>", "<details>"))


def test_a_few_tensors_show_one_to_a_line():
    w = torch.tensor([[-1.5, 2.0], [torch.nan, 0.0]])
    assert repr(Weights({"w": w, "inner": {"tie": w, "n": torch.tensor(7)}, "note": "hi"})).splitlines() == [
        "Weights: 3 tensors, 5 values, 24 B, f32/i64, 1 NaN",
        "  w          f32[2, 2]  16 B  [-1.5, 2]  1 NaN",
        "  inner.tie  f32[2, 2]        tied to w  1 NaN",
        "  inner.n    i64[]      8 B   [7, 7]",
        "  note       'hi'",
    ]


def test_a_thousand_tensors_fit_a_screen_and_a_small_page(large, tmp_path):
    large.save(tmp_path / "w.safetensors", {f"key {i}": "long " * 1000 for i in range(100)})
    for thing in (large, toro.inspect(tmp_path / "w.safetensors"), (large + 1).diff(large)):
        lines, page = repr(thing).splitlines(), thing._repr_html_()
        assert len(lines) <= 24 and repr(thing).isascii()
        assert any(line.startswith("  model.layers.*.mlp.fc.weight ") for line in lines)
        assert len(page.encode()) < 300_000 and "<script" not in page
        assert len(list(parsed(thing).iter("p"))) == 1000


def test_modules_fold_in_natural_order_and_carry_their_faults(large):
    broken = large | {"model.layers.11.mlp.fc.bias": torch.full([8, 8], torch.inf)}
    for thing in (broken, broken.diff(large)):
        [top] = parsed(thing).findall("div/details")
        assert [b.text.strip() for b in top.findall("details/summary/b")] == list(map(str, range(100)))
        marked = [b.text.strip() for b in top.iter("b") if b.find("mark") is not None]
        assert marked == ["model.layers", "11", "mlp.fc", "bias"]
        assert "inf" in next(line for line in repr(thing).splitlines() if "fc.bias" in line)


def test_histograms_and_bars():
    values = torch.tensor([0.0] * 8 + [0.5] * 4 + [1.0])
    assert parsed(Weights(w=values)).find(".//i").text == "█     ▄     ▁"
    base = Weights(a=torch.ones(1), b=torch.ones(1))
    bars = parsed(Weights(a=base["a"] * 1.1, b=base["b"] * 1.2).diff(base).sorted()).iter("u")
    assert [bar.get("style") for bar in bars] == ["width:100%", "width:50%"]


def test_names_stay_text(tmp_path):
    name = "<img src=x>&\x1b[2J\u202e"
    weights = Weights({name: torch.ones(1), "tie": torch.ones(1), "text": name})
    weights["tie"] = weights[name]
    weights.save(tmp_path / "w.pt", {name: name})
    for thing in (weights, toro.inspect(tmp_path / "w.pt"), (weights * 2).diff(weights | {"text": ""})):
        assert r"<img src=x>&\x1b[2J\u202e" in "".join(parsed(thing).itertext())
        assert repr(thing).replace("\n", "").isprintable()


@pytest.mark.filterwarnings("ignore")
def test_any_weights_can_be_shown(device):
    odd = {
        "sparse": torch.eye(2).to_sparse(),
        "empty": torch.zeros(0),
        "lazy": torch.nn.UninitializedParameter(),
        "meta": torch.ones(2, device="meta"),
        "complex": torch.tensor([1j, 2]),
        "mask": torch.tensor([True, False]),
        "mask.": {"": torch.ones(2), 1: None},
    }
    for weights in (Weights(), Weights(Tied().to(device)) | odd):
        assert repr(weights).startswith("Weights: ")
        assert parsed(weights).find(".//h6").text == repr(weights).splitlines()[0]
    torch.func.vmap(lambda x: x * len(repr(Weights(x=x))))(torch.ones(2, 2))
