"""The backward graph, as a text tree and as a picture."""
