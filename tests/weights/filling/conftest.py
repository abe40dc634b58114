import pytest

import toro


@pytest.fixture
def saved(tmp_path):
    def save(obj, name="w.safetensors", **options):
        toro.save(obj, tmp_path / name, **options)
        return tmp_path / name

    return save
