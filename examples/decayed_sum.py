"""A plugin that adds an operation, with its gradient and a kernel of its own for the CPU."""

from loomgrad import Tensor, ops
from loomgrad.backend import Builder, Ops, Proposal, upper
from loomgrad.extend import call_operation


@ops.operation("decayed_sum")
def decayed_sum(x, *, decay):
    """y[i, t] = x[i, t] + decay * y[i, t - 1]. As a matrix product, it takes n² steps a row."""
    steps = ops.iota(x.shape[1])
    lag = steps - ops.reshape(steps, (x.shape[1], 1))
    weights = (lag >= 0).where(x.const_like(decay).alu(Ops.POW, lag.cast(x.dtype)), 0)
    return ops.matmul(x, weights).cast(x.dtype)


@decayed_sum.register_vjp
def gradient(g, y, x, *, decay):
    return [ops.flip(decayed_sum(ops.flip(g, [1]), decay=decay), [1])]


@decayed_sum.register_kernel("CPU")
def one_row_for_each_workgroup(kernel, target):
    (x,) = kernel.operands
    rows, length = x.shape
    b = Builder("decayed_sum", groups=upper(rows))
    total = b.register(x.dtype, 0)
    with b.loop(length) as t:
        offset = b.group * length + t
        total.set(kernel.load(0, offset) + total.get() * kernel.attributes["decay"])
        b.store_all(kernel.store(0, offset, total.get()))
    return Proposal("decayed sum", (b.finish(),))


if __name__ == "__main__":
    x = Tensor([[4.0, 0.0, 1.0]])
    y = call_operation(decayed_sum, x * 2, decay=0.5) + 1  # one kernel
    (slope,) = y.sum().gradient(x)
    print(y.tolist(), slope.tolist())  # [[9, 5, 5]] [[3.5, 3, 2]]
