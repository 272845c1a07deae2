"""A fused matrix product and flash attention in the tile language. They run on every backend."""

import math

from loomgrad import Tensor, tile


@tile.kernel
def linear_relu(x, weight, bias):
    (m, k), n = x.shape, weight.shape[1]
    out = tile.output((m, n), x.dtype)
    for rows, columns in tile.grid(m, n):
        total = tile.zeros(rows, columns)
        for depth in tile.range(k):
            total += x[rows, depth] @ weight[depth, columns]
        out[rows, columns] = (total + bias[columns]).maximum(0)
    return out


@linear_relu.register_vjp
def gradients(g, y, x, weight, bias):
    g = (y > 0).where(g, 0)
    return g @ weight.T, x.T @ g, g.sum(0)


@tile.kernel
def causal_attention(q, k, v):
    heads, length, width = q.shape
    scale = width**-0.5 * math.log2(math.e)  # for exp2, which is one instruction
    out = tile.output(q.shape, q.dtype)
    for head, rows in tile.grid(heads, length, blocks=(1, None)):
        queries = q[head, rows, :]
        row_max, row_sum = tile.full([rows], -math.inf), tile.zeros(rows)
        total = tile.zeros(rows, width)
        for keys in tile.range(rows.stop):
            scores = queries @ k[head, keys, :].T * scale
            scores = (keys[None, :] <= rows[:, None]).where(scores, -math.inf)
            new_max = row_max.maximum(scores.max(1))
            weights, rescale = (scores - new_max[:, None]).exp2(), (row_max - new_max).exp2()
            row_max, row_sum = new_max, row_sum * rescale + weights.sum(1)
            total = total * rescale[:, None] + weights.cast(v.dtype) @ v[head, keys, :]
        out[head, rows, :] = total / row_sum[:, None]
    return out


if __name__ == "__main__":
    x, weight, bias = Tensor.randn(300, 200), Tensor.randn(200, 100), Tensor.randn(100)
    print(linear_relu(x, weight, bias).allclose((x @ weight + bias).relu(), atol=1e-3).item())
    q, k, v = (Tensor.randn(4, 300, 64) for _ in range(3))
    expected = q.scaled_dot_product_attention(k, v, is_causal=True)
    print(causal_attention(q, k, v).allclose(expected, atol=1e-4).item())
