"""Inverses, determinants, norms and linear systems."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor as Raw

from toro._core.formulas.first_order import mended
from toro._tensor import ops, results
from toro._tensor.aliases import Ints, TensorLike
from toro._tensor.base import Base, call, given

if TYPE_CHECKING:
    from toro._tensor.tensor import Tensor

_det, _lstsq = mended(torch.det), mended(torch.linalg.lstsq)


class LinearAlgebra(Base):
    """Inverses, determinants, norms and linear systems."""

    __slots__ = ()

    def trace(self) -> Tensor:
        """The sum of a matrix's diagonal."""
        return self._unary(ops.trace)

    def det(self) -> Tensor:
        """The determinant of each matrix."""
        return self._unary(_det)

    def logdet(self) -> Tensor:
        """The logarithm of the determinant, and NaN where that is negative."""
        return self._unary(ops.logdet)

    def slogdet(self) -> results.SignLogAbsDet:
        """The determinant's sign, and the logarithm of its absolute value."""
        return self._query(Raw.slogdet)

    def inverse(self) -> Tensor:
        """The inverse of each matrix. To apply it to something, `solve` is more accurate."""
        return self._unary(ops.inverse)

    def inv(self) -> Tensor:
        """Another name for `inverse`."""
        return self._unary(torch.linalg.inv)

    def inv_ex(self, *, check_errors: bool = False) -> results.InverseInfo:
        """`inv`, reporting failure in `info` instead of raising."""
        return call(torch.linalg.inv_ex, self, check_errors=check_errors)

    def pinverse(self, rcond: float = 1e-15) -> Tensor:
        """The pseudo-inverse, counting singular values below `rcond` times the largest as zero."""
        return self._binary(ops.pinverse, rcond)

    def pinv(
        self,
        rcond: float | TensorLike | None = None,
        hermitian: bool = False,
        *,
        atol: float | TensorLike | None = None,
        rtol: float | TensorLike | None = None,
    ) -> Tensor:
        """The pseudo-inverse, counting singular values within the tolerances as zero."""
        return call(torch.linalg.pinv, self, hermitian=hermitian, **given(rcond=rcond, atol=atol, rtol=rtol))

    def matrix_rank(
        self,
        tol: float | TensorLike | None = None,
        hermitian: bool = False,
        *,
        atol: float | TensorLike | None = None,
        rtol: float | TensorLike | None = None,
    ) -> Tensor:
        """The number of singular values above the tolerances. For the number of axes, see `rank`."""
        return call(
            torch.linalg.matrix_rank, self, hermitian=hermitian, **given(tol=tol, atol=atol, rtol=rtol)
        )

    def tensorinv(self, ind: int = 2) -> Tensor:
        """The inverse under `tensordot` over `ind` axes."""
        return self._binary(torch.linalg.tensorinv, ind)

    def matrix_exp(self) -> Tensor:
        """The matrix exponential."""
        return self._unary(ops.matrix_exp)

    def matrix_sqrth(self) -> Tensor:
        """The square root of a positive-definite matrix. Older releases of torch lack it."""
        return self._unary(torch.linalg.matrix_sqrth)  # type: ignore[attr-defined]

    def matrix_power(self, n: int) -> Tensor:
        """The matrix multiplied by itself `n` times. A negative `n` uses the inverse."""
        return self._binary(ops.matrix_power, n)

    def vander(self, *, N: int | None = None) -> Tensor:
        """The Vandermonde matrix: the powers 0 to `N - 1` of each element."""
        return call(torch.linalg.vander, self, N=N)

    def linalg_norm(
        self,
        ord: float | str | None = None,
        dim: Ints | None = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """A vector norm along one axis, or a matrix norm over two."""
        return call(torch.linalg.norm, self, ord, dim, keepdim, dtype=dtype)

    def vector_norm(
        self,
        ord: float = 2,
        dim: Ints | None = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """The `ord`-norm along `dim`, or of all elements as one vector."""
        if dtype is None and not keepdim:
            if ord == 2 and dim is None:
                return self._unary(torch.linalg.vector_norm)
            return self._ternary(torch.linalg.vector_norm, ord, dim)
        return call(torch.linalg.vector_norm, self, ord, dim, keepdim, dtype=dtype)

    def matrix_norm(
        self,
        ord: float | str = "fro",
        dim: Sequence[int] = (-2, -1),
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """A matrix norm: `"fro"`, `"nuc"`, or an operator norm such as 2."""
        return call(torch.linalg.matrix_norm, self, ord, dim, keepdim, dtype=dtype)

    def cond(self, p: float | str | None = None) -> Tensor:
        """The condition number, by default in the 2-norm."""
        return self._binary(torch.linalg.cond, p)

    def solve(self, B: TensorLike, *, left: bool = True) -> Tensor:
        """The `X` for which `self @ X == B`, or `X @ self == B` if not `left`."""
        if left:
            return self._binary(torch.linalg.solve, B)
        return call(torch.linalg.solve, self, B, left=left)

    def solve_ex(self, B: TensorLike, *, left: bool = True, check_errors: bool = False) -> results.ResultInfo:
        """`solve`, reporting failure in `info` instead of raising."""
        return call(torch.linalg.solve_ex, self, B, left=left, check_errors=check_errors)

    def solve_triangular(
        self, B: TensorLike, *, upper: bool, left: bool = True, unitriangular: bool = False
    ) -> Tensor:
        """`solve` for a triangular matrix."""
        return call(
            torch.linalg.solve_triangular, self, B, upper=upper, left=left, unitriangular=unitriangular
        )

    def tensorsolve(self, other: TensorLike, dims: Ints | None = None) -> Tensor:
        """The `X` for which `tensordot(self, X, X.rank) == other`."""
        return self._ternary(torch.linalg.tensorsolve, other, dims)

    def lstsq(
        self, b: TensorLike, rcond: float | None = None, *, driver: str | None = None
    ) -> results.LeastSquares:
        """The `X` that brings `self @ X` closest to `b`."""
        return call(_lstsq, self, b, rcond, driver=driver)

    def cholesky_solve(self, input2: TensorLike, upper: bool = False) -> Tensor:
        """Solve for this right-hand side, given the Cholesky factor `input2`."""
        return self._ternary(ops.cholesky_solve, input2, upper)

    def cholesky_inverse(self, upper: bool = False) -> Tensor:
        """The inverse of the matrix whose Cholesky factor this is."""
        return self._binary(ops.cholesky_inverse, upper)

    def lu_solve(self, LU_data: TensorLike, LU_pivots: TensorLike) -> Tensor:
        """Solve for this right-hand side, given the results of `lu`."""
        return self._ternary(ops.lu_solve, LU_data, LU_pivots)

    def linalg_lu_solve(
        self, pivots: TensorLike, B: TensorLike, *, left: bool = True, adjoint: bool = False
    ) -> Tensor:
        """Solve for `B`, where this and `pivots` come from `lu_factor`."""
        return call(torch.linalg.lu_solve, self, pivots, B, left=left, adjoint=adjoint)

    def ldl_solve(self, pivots: TensorLike, B: TensorLike, *, hermitian: bool = False) -> Tensor:
        """Solve for `B`, where this and `pivots` come from `ldl_factor`."""
        return call(torch.linalg.ldl_solve, self, pivots, B, hermitian=hermitian)
