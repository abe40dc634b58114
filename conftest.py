import pytest

import toro


@pytest.fixture(autouse=True)
def _names_for_doctests(doctest_namespace):
    doctest_namespace.update(toro=toro, Tensor=toro.Tensor)
