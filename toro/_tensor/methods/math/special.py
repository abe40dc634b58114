"""Special functions and orthogonal polynomials."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor as Raw

from toro._tensor import ops
from toro._tensor.aliases import Operand, TensorLike
from toro._tensor.base import Base

if TYPE_CHECKING:
    from toro._tensor.tensor import Tensor


class Special(Base):
    """Special functions and orthogonal polynomials."""

    __slots__ = ()

    def erf(self) -> Tensor:
        """The error function."""
        return self._unary(ops.erf)

    def erf_(self) -> Tensor:
        """`erf`, in place."""
        return self._update(Raw.erf_)

    def erfc(self) -> Tensor:
        """`1 - erf(x)`, accurate for large `x`."""
        return self._unary(ops.erfc)

    def erfc_(self) -> Tensor:
        """`erfc`, in place."""
        return self._update(Raw.erfc_)

    def erfinv(self) -> Tensor:
        """The inverse of `erf`."""
        return self._unary(ops.erfinv)

    def erfinv_(self) -> Tensor:
        """`erfinv`, in place."""
        return self._update(Raw.erfinv_)

    def erfcx(self) -> Tensor:
        """`exp(x**2) * erfc(x)`, without overflow."""
        return self._unary(torch.special.erfcx)

    def ndtr(self) -> Tensor:
        """The standard normal distribution function."""
        return self._unary(torch.special.ndtr)

    def ndtri(self) -> Tensor:
        """The standard normal quantile, the inverse of `ndtr`."""
        return self._unary(torch.special.ndtri)

    def log_ndtr(self) -> Tensor:
        """`log(ndtr(x))`, accurate far into the tail."""
        return self._unary(torch.special.log_ndtr)

    def expit(self) -> Tensor:
        """Another name for `sigmoid`."""
        return self._unary(torch.special.expit)

    def lgamma(self) -> Tensor:
        """The logarithm of the gamma function's absolute value."""
        return self._unary(ops.lgamma)

    def lgamma_(self) -> Tensor:
        """`lgamma`, in place."""
        return self._update(Raw.lgamma_)

    def gammaln(self) -> Tensor:
        """Another name for `lgamma`."""
        return self._unary(torch.special.gammaln)

    def digamma(self) -> Tensor:
        """The derivative of `lgamma`."""
        return self._unary(ops.digamma)

    def digamma_(self) -> Tensor:
        """`digamma`, in place."""
        return self._update(Raw.digamma_)

    def psi(self) -> Tensor:
        """Another name for `digamma`."""
        return self._unary(torch.special.psi)

    def polygamma(self, n: int) -> Tensor:
        """The `n`-th derivative of `digamma`."""
        return self._binary(Raw.polygamma, n)

    def polygamma_(self, n: int) -> Tensor:
        """`polygamma`, in place."""
        return self._update_with(Raw.polygamma_, n)

    def mvlgamma(self, p: int) -> Tensor:
        """The logarithm of the multivariate gamma function in `p` dimensions."""
        return self._binary(ops.mvlgamma, p)

    def mvlgamma_(self, p: int) -> Tensor:
        """`mvlgamma`, in place."""
        return self._update_with(Raw.mvlgamma_, p)

    def multigammaln(self, p: int) -> Tensor:
        """Another name for `mvlgamma`."""
        return self._binary(torch.special.multigammaln, p)

    def igamma(self, other: TensorLike) -> Tensor:
        """The regularised lower incomplete gamma function, integrated up to `other`."""
        return self._binary(ops.igamma, other)

    def igamma_(self, other: TensorLike) -> Tensor:
        """`igamma`, in place."""
        return self._update_with(Raw.igamma_, other)

    def igammac(self, other: TensorLike) -> Tensor:
        """The regularised upper incomplete gamma function, integrated from `other`."""
        return self._binary(ops.igammac, other)

    def igammac_(self, other: TensorLike) -> Tensor:
        """`igammac`, in place."""
        return self._update_with(Raw.igammac_, other)

    def gammainc(self, other: TensorLike) -> Tensor:
        """Another name for `igamma`."""
        return self._binary(torch.special.gammainc, other)

    def gammaincc(self, other: TensorLike) -> Tensor:
        """Another name for `igammac`."""
        return self._binary(torch.special.gammaincc, other)

    def zeta(self, other: Operand) -> Tensor:
        """The Hurwitz zeta function: the sum of `(k + other) ** -x` over `k` from 0."""
        return self._binary(torch.special.zeta, other)

    def airy_ai(self) -> Tensor:
        """The Airy function Ai."""
        return self._unary(torch.special.airy_ai)

    def i0(self) -> Tensor:
        """The modified Bessel function of the first kind, of order 0."""
        return self._unary(ops.i0)

    def i0_(self) -> Tensor:
        """`i0`, in place."""
        return self._update(Raw.i0_)

    def i0e(self) -> Tensor:
        """`exp(-abs(x)) * i0(x)`, without overflow."""
        return self._unary(torch.special.i0e)

    def i1(self) -> Tensor:
        """The modified Bessel function of the first kind, of order 1."""
        return self._unary(torch.special.i1)

    def i1e(self) -> Tensor:
        """`exp(-abs(x)) * i1(x)`, without overflow."""
        return self._unary(torch.special.i1e)

    def bessel_j0(self) -> Tensor:
        """The Bessel function of the first kind, of order 0."""
        return self._unary(torch.special.bessel_j0)

    def bessel_j1(self) -> Tensor:
        """The Bessel function of the first kind, of order 1."""
        return self._unary(torch.special.bessel_j1)

    def bessel_y0(self) -> Tensor:
        """The Bessel function of the second kind, of order 0."""
        return self._unary(torch.special.bessel_y0)

    def bessel_y1(self) -> Tensor:
        """The Bessel function of the second kind, of order 1."""
        return self._unary(torch.special.bessel_y1)

    def modified_bessel_i0(self) -> Tensor:
        """The function that `i0` computes, by another algorithm."""
        return self._unary(torch.special.modified_bessel_i0)

    def modified_bessel_i1(self) -> Tensor:
        """The function that `i1` computes, by another algorithm."""
        return self._unary(torch.special.modified_bessel_i1)

    def modified_bessel_k0(self) -> Tensor:
        """The modified Bessel function of the second kind, of order 0."""
        return self._unary(torch.special.modified_bessel_k0)

    def modified_bessel_k1(self) -> Tensor:
        """The modified Bessel function of the second kind, of order 1."""
        return self._unary(torch.special.modified_bessel_k1)

    def scaled_modified_bessel_k0(self) -> Tensor:
        """`exp(x) * modified_bessel_k0(x)`, without underflow."""
        return self._unary(torch.special.scaled_modified_bessel_k0)

    def scaled_modified_bessel_k1(self) -> Tensor:
        """`exp(x) * modified_bessel_k1(x)`, without underflow."""
        return self._unary(torch.special.scaled_modified_bessel_k1)

    def spherical_bessel_j0(self) -> Tensor:
        """The spherical Bessel function of order 0: `sin(x) / x`."""
        return self._unary(torch.special.spherical_bessel_j0)

    def chebyshev_polynomial_t(self, n: Operand) -> Tensor:
        """The Chebyshev polynomial of the first kind, of degree `n`."""
        return self._binary(torch.special.chebyshev_polynomial_t, n)

    def chebyshev_polynomial_u(self, n: Operand) -> Tensor:
        """The Chebyshev polynomial of the second kind, of degree `n`."""
        return self._binary(torch.special.chebyshev_polynomial_u, n)

    def chebyshev_polynomial_v(self, n: Operand) -> Tensor:
        """The Chebyshev polynomial of the third kind, of degree `n`."""
        return self._binary(torch.special.chebyshev_polynomial_v, n)

    def chebyshev_polynomial_w(self, n: Operand) -> Tensor:
        """The Chebyshev polynomial of the fourth kind, of degree `n`."""
        return self._binary(torch.special.chebyshev_polynomial_w, n)

    def shifted_chebyshev_polynomial_t(self, n: Operand) -> Tensor:
        """`chebyshev_polynomial_t` moved to the interval [0, 1]."""
        return self._binary(torch.special.shifted_chebyshev_polynomial_t, n)

    def shifted_chebyshev_polynomial_u(self, n: Operand) -> Tensor:
        """`chebyshev_polynomial_u` moved to the interval [0, 1]."""
        return self._binary(torch.special.shifted_chebyshev_polynomial_u, n)

    def shifted_chebyshev_polynomial_v(self, n: Operand) -> Tensor:
        """`chebyshev_polynomial_v` moved to the interval [0, 1]."""
        return self._binary(torch.special.shifted_chebyshev_polynomial_v, n)

    def shifted_chebyshev_polynomial_w(self, n: Operand) -> Tensor:
        """`chebyshev_polynomial_w` moved to the interval [0, 1]."""
        return self._binary(torch.special.shifted_chebyshev_polynomial_w, n)

    def hermite_polynomial_h(self, n: Operand) -> Tensor:
        """The physicists' Hermite polynomial of degree `n`."""
        return self._binary(torch.special.hermite_polynomial_h, n)

    def hermite_polynomial_he(self, n: Operand) -> Tensor:
        """The probabilists' Hermite polynomial of degree `n`."""
        return self._binary(torch.special.hermite_polynomial_he, n)

    def laguerre_polynomial_l(self, n: Operand) -> Tensor:
        """The Laguerre polynomial of degree `n`."""
        return self._binary(torch.special.laguerre_polynomial_l, n)

    def legendre_polynomial_p(self, n: Operand) -> Tensor:
        """The Legendre polynomial of degree `n`."""
        return self._binary(torch.special.legendre_polynomial_p, n)
