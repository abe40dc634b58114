import pytest
import torch

from toro import ShapeError, Tensor, ToroError

x, y = Tensor([1.0, 2.0]), Tensor([10.0, 20.0])
STATIC = """cat stack hstack vstack dstack column_stack multi_dot einsum block_diag cartesian_prod
    broadcast_tensors meshgrid"""


@pytest.mark.parametrize("name", STATIC.split())
def test_a_static_combiner_refuses_an_instance(name):
    with pytest.raises(TypeError, match=rf"would leave x out\. Write Tensor\.{name}\(") as caught:
        getattr(x, name)([y])
    assert isinstance(caught.value, ToroError)


@pytest.mark.parametrize("container", [list, tuple, iter, lambda parts: dict(enumerate(parts)).values()])
def test_cat_takes_any_collection_of_either_kind_of_tensor(container):
    assert Tensor.cat(container([x, y.raw])).tolist() == [1, 2, 10, 20]


def test_one_tensor_does_not_pass_for_a_list_of_its_rows():
    with pytest.raises(TypeError, match="cat: f32"):
        Tensor.cat(Tensor.ones(2, 2))


def test_where_has_a_static_form_and_torchs_own():
    first = Tensor([True, False])
    assert Tensor.where(first, x, y).tolist() == [1, 20]
    assert Tensor.where(first.raw, 0.0, y).tolist() == [0, 20]
    assert x.where(first, y).tolist() == [1, 20]


def test_where_tells_its_forms_apart_when_every_tensor_is_bool():
    a, b, c = (torch.tensor(bits, dtype=torch.bool) for bits in ([0, 1, 0, 1], [0, 0, 1, 1], [1, 1, 0, 0]))
    assert Tensor.where(Tensor(a), b, c).tolist() == torch.where(a, b, c).tolist()
    assert Tensor(a).where(b, c).tolist() == a.where(b, c).tolist() != torch.where(a, b, c).tolist()


def test_meshgrid_takes_its_vectors_loose_or_in_a_list():
    for grids in (Tensor.meshgrid(x, y), Tensor.meshgrid([x, y])):
        assert [grid.tolist() for grid in grids] == [[[1, 1], [2, 2]], [[10, 20], [10, 20]]]


def test_a_failed_cat_names_the_odd_item():
    with pytest.raises(ShapeError, match=r"cat: item 2, f32\[1, 2\], does not fit item 0, f32\[2\]"):
        Tensor.cat([x, y, x[None]])
