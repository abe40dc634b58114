import inspect
import itertools
import random
import re
import sys
from xml.etree import ElementTree

import pytest
import torch

import toro
from toro import GradError, Tensor, ToroError

SVG = "{http://www.w3.org/2000/svg}"


def leaf(*shape):
    return Tensor.ones(*shape).with_grad()


def labels(graph):
    return ["".join(text.itertext()) for text in ElementTree.fromstring(graph.to_svg()).iter(f"{SVG}text")]


def test_the_tree_has_shapes_and_names_and_spells_a_shared_node_once():
    w, b = leaf(3, 2), leaf(2)
    hidden = Tensor.ones(4, 3).matmul(w) + b
    assert repr((hidden.exp() * hidden).sum().grad_graph(w=w, hidden=hidden)).splitlines() == [
        "Sum f32[]",
        "└─ Mul f32[4, 2]",
        "   ├─ Exp f32[4, 2]",
        "   │  └─ hidden = Add f32[4, 2]  #1",
        "   │     ├─ Mm f32[4, 2]",
        "   │     │  └─ w f32[3, 2]",
        "   │     └─ leaf f32[2]",
        "   └─ hidden = Add f32[4, 2]  (see #1)",
    ]


def test_modules_and_trees_name_their_tensors():
    layer, gain = torch.nn.Linear(3, 2), leaf(2)
    graph = (Tensor.ones(4, 3).through(layer) * gain).grad_graph(net=layer, p={"gains": [gain]})
    assert {"net.weight f32[2, 3]", "net.bias f32[2]", "p.gains[0] f32[2]"} <= set(labels(graph))


def test_a_name_that_gets_no_gradient_is_pointed_out():
    x = leaf(2)
    graph = x.sum().grad_graph(x=x, lost=leaf(2), data=Tensor.ones(2))
    assert repr(graph).splitlines()[-1] == labels(graph)[-1] == "Not in this graph: lost, data (not tracked)"


def test_a_lone_leaf_several_outputs_and_rules_have_their_labels():
    def cube(x):
        return x.pow(3)

    x = leaf(4)
    assert labels(x.grad_graph(limit=x)) == ["limit f32[4]"]
    y = toro.custom_grad(cube, lambda grad, output, x: grad)(x.clip_grad(-1, 1).chunk(2)[0])
    assert labels(y.grad_graph()) == [
        "custom_grad(cube) f32[2]",
        "Split 2 × f32[2]",
        "clip_grad f32[4]",
        "leaf f32[4]",
    ]


def test_links_are_drawn_under_their_own_names():
    y = leaf(2).scale_grad(2).straight_through(Tensor.sign).tap_grad(print)
    assert [label.split()[0] for label in labels(y.grad_graph())] == [
        "tap_grad",
        "straight_through",
        "scale_grad",
        "leaf",
    ]


def test_a_real_model_and_a_wide_fan_fit_a_page():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16)
    encoder = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    fan = {f"weight_{i}": leaf(2) for i in range(24)}
    for graph in (
        Tensor.ones(4, 8).through(encoder).grad_graph(encoder=encoder),
        Tensor.stack(list(fan.values())).grad_graph(**fan),
    ):
        assert int(ElementTree.fromstring(graph.to_svg()).get("width")) < 1400


def test_drawing_leaves_the_graph_usable_and_works_after_backward():
    x = leaf(2)
    loss = x.sqr().sum()
    before = repr(loss.grad_graph())
    assert x.grad is None
    loss.backward()
    assert x.grad.tolist() == [2, 2]
    assert repr(loss.grad_graph()) == before


def test_a_notebook_gets_the_svg_with_names_escaped():
    x = leaf(1)
    graph = x.sum().grad_graph(**{"<a&b>": x})
    assert graph._repr_svg_() == graph.to_svg()
    assert "<a&b> f32[1]" in labels(graph)


def deep():
    x = y = leaf(1)
    for _ in range(9_999):
        y = y.sin()
    return y, x


def wide():
    leaves = [leaf(1) for _ in range(9_999)]
    return Tensor.stack(leaves), leaves[5_000]


def braided():
    x = y = leaf(1)
    for _ in range(3_333):
        y = y.sin() + y.cos()
    return y, x


@pytest.mark.parametrize("make", [deep, wide, braided])
def test_ten_thousand_nodes_are_folded_without_recursion_and_all_counted(make):
    root, x = make()
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 100)
    try:
        graph = root.grad_graph(x=x)
        text, shown = repr(graph), labels(graph)
    finally:
        sys.setrecursionlimit(limit)
    assert len(shown) <= 60
    assert "x f32[1]" in shown
    assert "x f32[1]" in text
    folds = [re.match(r"([\d,]+) (operations|more leaves)", label) for label in shown]
    assert sum(int(fold[1].replace(",", "")) if fold else 1 for fold in folds) == 10_000


def test_a_named_step_survives_folding():
    y = leaf(1)
    steps = [y := y.sin() for _ in range(200)]
    assert "middle = Sin f32[1]" in labels(y.grad_graph(middle=steps[100]))


@pytest.mark.parametrize("seed", range(20))
def test_a_random_graph_is_drawn_within_its_limit_and_its_frame_without_overlaps(seed):
    choose = random.Random(seed)
    nodes = [leaf(1) for _ in range(choose.randint(1, 20))]
    for _ in range(choose.randint(1, 80)):
        nodes.append(choose.choice(nodes[-3:]) * choose.choice(nodes))
    limit = choose.choice([8, 9, 16, 30, 200])
    names = {f"n{i}": node for i, node in enumerate(nodes) if choose.random() < 0.2}
    picture = ElementTree.fromstring(nodes[-1].grad_graph(limit, **names).to_svg())
    frame, *boxes = [
        [float(rect.get(key, 0)) for key in ("x", "y", "width", "height")]
        for rect in picture.iter(f"{SVG}rect")
    ]
    assert len(boxes) <= limit
    assert all(x > -0.2 and x + width <= frame[2] and y + height <= frame[3] for x, y, width, height in boxes)
    for a, b in itertools.combinations(sorted(boxes), 2):
        assert a[1] != b[1] or a[0] + a[2] < b[0]


def test_what_cannot_be_drawn_is_refused():
    x = leaf(2)
    with pytest.raises(GradError, match="is not tracked, so it has no backward graph"):
        Tensor.ones(2).grad_graph()
    with pytest.raises(ToroError, match=r"Name tensors by keyword: grad_graph\(w=w\)"):
        x.sum().grad_graph(x)
    with pytest.raises(ToroError, match="lr is a float, which holds no tensor"):
        x.sum().grad_graph(lr=0.1)
