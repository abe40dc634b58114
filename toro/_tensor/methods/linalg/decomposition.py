"""Matrix factorisations, eigenvalues and singular values."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor as Raw

from toro._tensor import ops, results
from toro._tensor.aliases import TensorLike
from toro._tensor.base import Base, call

if TYPE_CHECKING:
    from toro._tensor.tensor import Tensor


class Decomposition(Base):
    """Matrix factorisations, eigenvalues and singular values."""

    __slots__ = ()

    def cholesky(self, upper: bool = False) -> Tensor:
        """The triangular `L` for which `L @ L.mH` is this positive-definite matrix, or `L.mH` if `upper`."""
        return call(torch.linalg.cholesky, self, upper=upper)

    def cholesky_ex(self, *, upper: bool = False, check_errors: bool = False) -> results.CholeskyInfo:
        """`cholesky`, reporting failure in `info` instead of raising."""
        return call(torch.linalg.cholesky_ex, self, upper=upper, check_errors=check_errors)

    def qr(self, some: bool = True) -> results.QR:
        """An orthogonal `Q` and a triangular `R` whose product this is. `some=False` makes `Q` square."""
        return self._binary(torch.linalg.qr, "reduced" if some else "complete")

    def linalg_qr(self, mode: str = "reduced") -> results.QR:
        """`qr`, with a `mode` of `"reduced"`, `"complete"` or `"r"`."""
        return self._binary(torch.linalg.qr, mode)

    def geqrf(self) -> results.Reflectors:
        """The QR factorisation in LAPACK's compact form, as Householder reflectors."""
        return self._query(Raw.geqrf)

    def householder_product(self, tau: TensorLike) -> Tensor:
        """The `Q` that the reflectors from `geqrf` stand for."""
        return self._binary(torch.linalg.householder_product, tau)

    def orgqr(self, input2: TensorLike) -> Tensor:
        """Another name for `householder_product`."""
        return self._binary(ops.orgqr, input2)

    def ormqr(
        self, input2: TensorLike, input3: TensorLike, left: bool = True, transpose: bool = False
    ) -> Tensor:
        """Multiply `input3` by the `Q` that this and `input2`, from `geqrf`, stand for."""
        return call(Raw.ormqr, self, input2, input3, left, transpose)

    def svd(self, some: bool = True, compute_uv: bool = True) -> results.SVD:
        """`(U, S, V)`, such that this is `U @ diag(S) @ V.mH`. `linalg_svd` gives `V.mH` instead."""
        return self._ternary(ops.svd, some, compute_uv)

    def linalg_svd(self, full_matrices: bool = True, *, driver: str | None = None) -> results.LinalgSVD:
        """`(U, S, Vh)`, such that this is `U @ diag(S) @ Vh`."""
        return call(torch.linalg.svd, self, full_matrices, driver=driver)

    def svdvals(self, *, driver: str | None = None) -> Tensor:
        """The singular values, largest first."""
        return call(torch.linalg.svdvals, self, driver=driver)

    def svd_lowrank(
        self, q: int | None = 6, niter: int | None = 2, M: TensorLike | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A randomised `(U, S, V)` of rank `q`."""
        return call(torch.svd_lowrank, self, q, niter, M)

    def pca_lowrank(
        self, q: int | None = None, center: bool = True, niter: int = 2
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A randomised `(U, S, V)` whose `V` holds the first `q` principal directions."""
        return call(torch.pca_lowrank, self, q, center, niter)

    def eig(self) -> results.Eigen:
        """The complex eigenvalues and eigenvectors of a square matrix."""
        return self._query(torch.linalg.eig)

    def eigvals(self) -> Tensor:
        """The complex eigenvalues of a square matrix."""
        return self._unary(torch.linalg.eigvals)

    def eigh(self, UPLO: str = "L") -> results.Eigen:
        """The ascending eigenvalues, and the eigenvectors, of a symmetric or Hermitian matrix."""
        return self._binary(torch.linalg.eigh, UPLO)

    def eigvalsh(self, UPLO: str = "L") -> Tensor:
        """The ascending eigenvalues of a symmetric or Hermitian matrix."""
        return self._binary(torch.linalg.eigvalsh, UPLO)

    def lu(self, pivot: bool = True, get_infos: bool = False) -> tuple[Tensor, ...]:
        """The packed LU factors and their pivots, and with `get_infos` a status for each matrix."""
        return self._ternary(Raw.lu, pivot, get_infos)

    def linalg_polar(self) -> results.Polar:
        """Orthonormal columns `U` and a positive semidefinite `H` whose product this is. Newer torch only."""
        return self._query(torch.linalg.polar)  # type: ignore[attr-defined]

    def linalg_lu(self, *, pivot: bool = True) -> results.PLU:
        """A permutation and two triangular matrices whose product this is."""
        return call(torch.linalg.lu, self, pivot=pivot)

    def lu_factor(self, *, pivot: bool = True) -> results.LUFactor:
        """The packed LU factors and their pivots, for `linalg_lu_solve`."""
        return call(torch.linalg.lu_factor, self, pivot=pivot)

    def lu_factor_ex(self, *, pivot: bool = True, check_errors: bool = False) -> results.LUFactorInfo:
        """`lu_factor`, reporting failure in `info` instead of raising."""
        return call(torch.linalg.lu_factor_ex, self, pivot=pivot, check_errors=check_errors)

    def lu_unpack(
        self, LU_pivots: TensorLike, unpack_data: bool = True, unpack_pivots: bool = True
    ) -> results.PLU:
        """The matrices `(P, L, U)` from the packed result of `lu_factor`."""
        return call(ops.lu_unpack, self, LU_pivots, unpack_data, unpack_pivots)

    def ldl_factor(self, *, hermitian: bool = False) -> results.LDLFactor:
        """The packed LDL factors of a symmetric matrix and their pivots, for `ldl_solve`."""
        return call(torch.linalg.ldl_factor, self, hermitian=hermitian)

    def ldl_factor_ex(self, *, hermitian: bool = False, check_errors: bool = False) -> results.LDLFactorInfo:
        """`ldl_factor`, reporting failure in `info` instead of raising."""
        return call(torch.linalg.ldl_factor_ex, self, hermitian=hermitian, check_errors=check_errors)
