"""Factorisations and solvers. The last two axes of an operand are a matrix, and the rest a batch.

Each sequential algorithm is an operation that decomposes into a loop over columns, and that
`kernels/linalg/` claims. The others are made of those and of `dot`.
"""

from loomgrad.ops.linalg import elimination, householder, secular
from loomgrad.ops.linalg.elimination import cholesky, lu, row_order, solve_triangular
from loomgrad.ops.linalg.householder import qr
from loomgrad.ops.linalg.solvers import det, lu_solve, slogdet, solve
from loomgrad.ops.linalg.spectra import eigh, pinv, svd

SEQUENTIAL = (
    cholesky,
    lu,
    row_order,
    elimination.forward_substitution,
    householder.triangularize,
    householder.tridiagonalize,
    householder.bidiagonalize,
    secular.divide_and_conquer,
)

__all__ = [
    "cholesky", "det", "eigh", "lu", "lu_solve", "pinv", "qr", "row_order", "slogdet",
    "solve", "solve_triangular", "svd",
]  # fmt: skip
