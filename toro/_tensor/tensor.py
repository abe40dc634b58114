"""The class, assembled from one mixin a topic."""

from __future__ import annotations

import sys

from toro._tensor.activation import Activation
from toro._tensor.arithmetic import Arithmetic
from toro._tensor.calculus import Calculus
from toro._tensor.casts import Casts
from toro._tensor.chaining import Chaining
from toro._tensor.combining import Combining
from toro._tensor.comparison import Comparison
from toro._tensor.complex_numbers import ComplexNumbers
from toro._tensor.contracts import Contracts
from toro._tensor.conversion import Conversion
from toro._tensor.convolution import Convolution
from toro._tensor.creation import Creation
from toro._tensor.decomposition import Decomposition
from toro._tensor.display import Display
from toro._tensor.dropout import Dropout
from toro._tensor.exchange import Exchange
from toro._tensor.exponential import Exponential
from toro._tensor.extremes import Extremes
from toro._tensor.fft import Fourier
from toro._tensor.files import Files
from toro._tensor.gathering import Gathering
from toro._tensor.grad import Grad
from toro._tensor.guards import Guards
from toro._tensor.indexing import Indexing
from toro._tensor.interop import Interop
from toro._tensor.layers import Layers
from toro._tensor.layout import Layout
from toro._tensor.likeness import Likeness
from toro._tensor.linalg import LinearAlgebra
from toro._tensor.logic import Logic
from toro._tensor.loss import Loss
from toro._tensor.max_pooling import MaxPooling
from toro._tensor.memory import Memory
from toro._tensor.movement import Movement
from toro._tensor.normalization import Normalization
from toro._tensor.operators import Operators
from toro._tensor.pooling import Pooling
from toro._tensor.products import Products
from toro._tensor.properties import Properties
from toro._tensor.protocols import Protocols
from toro._tensor.reduction import Reduction
from toro._tensor.registration import register
from toro._tensor.rounding import Rounding
from toro._tensor.sampling import Sampling
from toro._tensor.shape import Reshaping
from toro._tensor.sharding import Sharding
from toro._tensor.shorthand import Shorthand
from toro._tensor.sorting import Sorting
from toro._tensor.sparse import Sparse
from toro._tensor.special import Special
from toro._tensor.splitting import Splitting
from toro._tensor.statistics import Statistics
from toro._tensor.trigonometry import Trigonometry


class Tensor(
    Creation,
    Activation,
    Arithmetic,
    Calculus,
    Casts,
    Chaining,
    Combining,
    Comparison,
    ComplexNumbers,
    Contracts,
    Conversion,
    Convolution,
    Decomposition,
    Display,
    Dropout,
    Exchange,
    Exponential,
    Extremes,
    Files,
    Fourier,
    Gathering,
    Grad,
    Guards,
    Indexing,
    Interop,
    Layers,
    Layout,
    Likeness,
    LinearAlgebra,
    Logic,
    Loss,
    MaxPooling,
    Memory,
    Movement,
    Normalization,
    Operators,
    Pooling,
    Products,
    Properties,
    Protocols,
    Reduction,
    Reshaping,
    Rounding,
    Sampling,
    Sharding,
    Shorthand,
    Sorting,
    Sparse,
    Special,
    Splitting,
    Statistics,
    Trigonometry,
):
    """One `torch.Tensor`, held in `raw`, with all of torch as chainable methods.

    A name that `torch.Tensor` has means what it means there. Wherever a method takes a tensor, that
    may be a `Tensor` or a `torch.Tensor`, and every tensor in a result is a `Tensor`.

    >>> Tensor([[1.0, -2.0], [3.0, 4.0]]).relu().sum(0).tolist()
    [4.0, 4.0]
    """

    __slots__ = ()
    # Pickles name the class, and must outlive any change to the private layout.
    __module__ = "toro"


# The mixins wrap their results in this class, which they cannot import.
for _mixin in Tensor.__mro__[1:-1]:
    vars(sys.modules[_mixin.__module__])["Tensor"] = Tensor

register(Tensor)
