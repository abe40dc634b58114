import base64
import io
import re
import subprocess
import sys
import types
from html.parser import HTMLParser

import numpy as np
import pytest
import torch

from tests.display.oddities import INF, NAN, ODD
from toro import Tensor

Image = pytest.importorskip("PIL.Image")

GREEN, YELLOW, VIOLET = (0, 200, 60), (255, 200, 0), (125, 40, 200)


def _picture(x, which="heat map"):
    """The picture as Pillow decodes it, at its size on the screen."""
    tag = re.search(rf'alt="{which}" width="(\d+)" height="(\d+)".*?base64,(.*?)"', Tensor(x)._repr_html_())
    image = Image.open(io.BytesIO(base64.b64decode(tag[3]))).convert("RGBA")
    return np.asarray(image.resize((int(tag[1]), int(tag[2])), Image.NEAREST)).astype(int)


def _tags(html):
    found, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.update([tag, *dict(attributes)])
    parser.feed(html)
    return found


def _where(picture, colour):
    return np.argwhere((picture[..., :3] == colour).all(-1))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ODD)
def test_any_tensor_gives_small_passive_html(name):
    html = Tensor(ODD[name])._repr_html_()
    assert len(html.encode()) <= 100_000
    assert _tags(html) <= {*"div span b img details summary pre style alt width height src".split()}


@pytest.mark.parametrize("shape", [[2_000_000], [1500, 1500], [200, 199], [6] * 8, [3, 500, 500], [2] * 21])
def test_noise_of_any_shape_stays_under_100_kb(shape):
    x = (torch.rand(shape, dtype=torch.float64) - 0.5) * 1e7
    assert len(Tensor(x)._repr_html_().encode()) <= 100_000
    assert len(Tensor(x * 1j + x)._repr_html_().encode()) <= 100_000


def test_colours_diverge_about_zero(device):
    row = _picture(torch.tensor([[-1.0, 0.0, 1.0, 4.0]] * 2, device=device))[0]
    low, zero, high, highest = row[:: len(row) // 4, :3]
    assert low[2] > low[0] and high[0] > high[2]
    assert len(set(zero)) == 1 and zero.sum() > high.sum() > highest.sum()


@pytest.mark.parametrize(("value", "colour"), [(NAN, GREEN), (INF, YELLOW), (-INF, VIOLET)])
@pytest.mark.parametrize("shape", [[10_000_000], [2500, 4000], [10, 1000, 1000]])
def test_one_fault_in_ten_million_stays_visible(shape, value, colour):
    x = torch.ones(shape)
    x.view(-1)[7_654_321] = value
    assert len(_where(_picture(x), colour)) >= 16


def test_a_mark_is_where_the_fault_is():
    x = torch.zeros(3000, 2000)
    x[750, 1500] = NAN
    picture = _picture(x)
    assert _where(picture, GREEN).mean(0) / picture.shape[:2] == pytest.approx([0.25, 0.75], abs=0.02)


def test_higher_ranks_are_a_grid_of_slices():
    x = torch.zeros(2, 3, 4, 4)
    x[1, 2] = NAN
    picture = _picture(x)
    cell = picture.shape[1] // (3 * 5 - 1)
    assert picture.shape[:2] == (9 * cell, 14 * cell)
    assert _where(picture, GREEN).min(0).tolist() == [5 * cell, 10 * cell]
    assert picture[4 * cell, 0, 3] == 0  # the gap lets the page through, light or dark


def test_the_histograms_bars_are_numpys():
    x = torch.randn(50_000)
    counts = np.histogram(x.numpy(), 48)[0]
    heights = (_picture(x, "histogram")[:-8, ::4, 3] > 0).sum(0)
    assert heights == pytest.approx(counts / counts.max() * 56, abs=1.1)


def test_the_values_are_in_a_fold():
    assert re.search(r"<details>.*\[1, 2, 3\].*</details>", Tensor([1, 2, 3])._repr_html_())


def test_in_a_notebook_show_displays_html_with_its_label_escaped(monkeypatch):
    shown = []
    display = types.SimpleNamespace(display=lambda bundle, raw: shown.append(bundle))
    shell = types.SimpleNamespace(kernel=None)
    monkeypatch.setitem(
        sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell, display=display)
    )
    Tensor([1, 2]).show("a <i>tag</i> & more")
    assert "a &lt;i&gt;tag&lt;/i&gt; &amp; more" in shown[0]["text/html"]
    assert shown[0]["text/plain"].startswith("a <i>tag</i> & more = Tensor i64[2]")


def test_html_needs_no_matplotlib():
    code = "import sys, toro; toro.Tensor.randn(9, 9)._repr_html_(); print('matplotlib' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
