"""How Python, torch, numpy and other libraries take a Tensor."""
