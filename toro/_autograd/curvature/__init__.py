"""Second derivatives of losses and of functions, without their matrices."""
