"""Running a function of Tensors through torch.compile, and timing it."""
