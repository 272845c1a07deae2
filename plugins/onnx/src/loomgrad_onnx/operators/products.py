"""Linear algebra."""

from loomgrad import Tensor, linalg
from loomgrad_onnx.registry import implements
from loomgrad_onnx.values import widened

implements("MatMul")(Tensor.matmul)


@implements("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a = a.transpose(-1, -2) if transA and a.ndim > 1 else a
    product = a.dot(b.T if transB else b, widened(a).dtype)
    product = product if alpha == 1 else product * alpha
    if c is not None and beta:
        product = product + (c if beta == 1 else widened(c) * beta)
    return product.cast(a.dtype)


@implements("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return Tensor.einsum(equation, *operands).cast(operands[0].dtype)


@implements("Det")
def determinant(x: Tensor) -> Tensor:
    return linalg.det(x)
