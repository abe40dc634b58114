"""distilgpt2's forward pass: the chains of the notebook beside the same operations in plain torch."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F

import toro
from benchmarks.timing import interleaved, print_table

NOTEBOOK = Path(__file__).parents[1] / "notebooks" / "gpt2.ipynb"


def from_the_notebook():
    """Its forward function and its weights."""
    names = {}
    for cell in json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]:
        if "model" in cell["metadata"].get("tags", ()):
            exec("".join(cell["source"]), names)
    return names["gpt2"], names["w"]


def in_torch(ids, w):
    def dense(x, name):
        return F.linear(x, w[f"{name}.weight"].t(), w[f"{name}.bias"])

    def norm(x, name):
        return F.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])

    x = F.embedding(ids, w["wte.weight"]) + w["wpe.weight"][: ids.shape[1]]
    for layer in range(6):
        h = f"h.{layer}"
        heads = dense(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn").unflatten(-1, [-1, 64]).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(*heads.chunk(3, 1), is_causal=True)
        x = x + dense(mixed.transpose(1, 2).flatten(2), f"{h}.attn.c_proj")
        hidden = F.gelu(dense(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc"), approximate="tanh")
        x = x + dense(hidden, f"{h}.mlp.c_proj")
    return F.linear(norm(x, "ln_f"), w["wte.weight"])


def row(tokens, in_toro, plain):
    ids = toro.Tensor.randint(0, 50257, [1, tokens])
    torch.testing.assert_close(in_toro(ids).raw, in_torch(ids.raw, plain))
    seconds = interleaved(
        {"torch": lambda: in_torch(ids.raw, plain), "toro": lambda: in_toro(ids)}, rounds=40
    )
    return [str(tokens), f"{seconds['torch'] * 1e3:.1f}", f"{seconds['toro'] / seconds['torch']:.3f}"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    forward, weights = from_the_notebook()
    print_table(
        ["Tokens", "torch, ms", "toro"], [row(n, forward, toro.unwrap(weights)) for n in (1, 16, 128)]
    )
