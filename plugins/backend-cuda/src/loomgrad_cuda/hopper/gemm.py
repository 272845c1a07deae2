"""Fills the holes of gemm.cu for one contraction."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from string import Template

from loomgrad.backend import (
    Builder,
    Contraction,
    Intrinsic,
    Ops,
    Point,
    Program,
    Proposal,
    Ranges,
    Source,
    Target,
    UOp,
    as_index,
    dtypes,
    entry_name,
    extent,
    kernel_name,
    lanes,
    lower,
    max_volume,
)
from loomgrad_cuda.hopper.operands import DEPTH, RANK, Operand, operand_of
from loomgrad_cuda.hopper.packing import pack_operands
from loomgrad_cuda.hopper.tiling import TILE_ROWS, Tiling, choose_tiling
from loomgrad_cuda.renderer import CUDARenderer

_TEMPLATE = Template(Path(__file__).with_name("gemm.cu").read_text())
_THREADS = 384
_STAGING_BYTES = 8 * 16 * 64 * 4  # each multiplying warp has 16 rows of 64 floats
_BARRIER_BYTES = 128
_MOST_STAGES = 8
_SIXTEEN_BIT = dtypes.float16, dtypes.bfloat16
_VECTOR, _VECTORS, _ROWS_APART = 8, 4, 4  # a thread's share of its warp's staged rows


def propose_gemm(kernel: Contraction, target: Target) -> Proposal | None:
    if (
        kernel.a.dtype not in _SIXTEEN_BIT
        or kernel.b.dtype is not kernel.a.dtype
        or kernel.product.dtype is not dtypes.float32
        or not all(isinstance(extent(axis), int) for axis in kernel.ranges + kernel.k)
    ):
        return None
    kernel, copies = pack_operands(kernel)
    a, b = operand_of(kernel.a, kernel.m, kernel.k), operand_of(kernel.b, kernel.n, kernel.k)
    if a is None or b is None:
        return None
    batch = tuple(axis for axis in kernel.ranges if axis not in a.rows + b.rows)
    m, n, k = max_volume(a.rows), max_volume(b.rows), a.depth
    tiling = choose_tiling(a, b, max_volume(batch), target.cores)
    mostly_empty = min(m, n, k) < 16 or m * n < 32 * 32
    better_split = 8 * tiling.tiles <= target.cores and k > 64 * DEPTH
    if mostly_empty or better_split or tiling.tiles >= 1 << 30:
        return None
    source = _source(kernel, target, batch, a, b, tiling)
    return Proposal("wgmma contraction", (*copies, source))


def _source(
    kernel: Contraction, target: Target, batch: Ranges, a: Operand, b: Operand, tiling: Tiling
) -> Source:
    width, cluster = tiling.width, tiling.cluster
    stage_bytes = (TILE_ROWS + width) * DEPTH * 2
    room = target.local_bytes - _STAGING_BYTES - _BARRIER_BYTES
    stages = min(_MOST_STAGES, room // stage_bytes)

    staged = _staged_value(kernel)
    epilogue, position = _epilogue(kernel, target, staged, batch, a.rows, b.rows, tiling)
    signature = dataclasses.replace(
        epilogue.signature,
        name=kernel_name(kernel, "wgmma"),
        buffers=kernel.buffers,
        variables=kernel.variables,
        groups=tiling.blocks(target.cores),
        threads=_THREADS,
        local_bytes=stages * stage_bytes + _STAGING_BYTES + _BARRIER_BYTES,
        extra=tuple(
            operand.tensor_map(kernel.buffers.index(operand.access.buffer), rows, sharers)
            for operand, rows, sharers in ((a, TILE_ROWS, 1), (b, width, cluster))
        ),
    )
    renderer = CUDARenderer()
    parameters = renderer.parameters(dataclasses.replace(epilogue, signature=signature))
    names = position | {
        node: parameter.split()[-1]
        for node, parameter in zip(kernel.buffers + kernel.variables, parameters, strict=True)
    }
    needed = epilogue.signature.buffers + epilogue.signature.variables
    text = _TEMPLATE.substitute(
        name=entry_name(signature.name),
        parameters=", ".join(parameters),
        batches=max_volume(batch),
        m=max_volume(a.rows),
        n=max_volume(b.rows),
        k=a.depth,
        tile_n=width,
        stages=stages,
        cluster=cluster,
        operand_type="f16" if kernel.a.dtype is dtypes.float16 else "bf16",
        a_transposed=int(a.transposed),
        b_transposed=int(b.transposed),
        a_batch=_coordinates(a, batch),
        b_batch=_coordinates(b, batch),
        registers=", ".join(f"%{i}" for i in range(width // 2)),
        descriptors=f"%{width // 2}, %{width // 2 + 1}",
        adds=f"%{width // 2 + 2}",
        accumulators=", ".join(f'"+f"(sums[{i}])' for i in range(width // 2)),
        staged_type=renderer.type_names[staged.dtype],
        epilogue_parameters=", ".join(renderer.parameters(epilogue)),
        epilogue_arguments=", ".join(names[node] for node in needed),
        epilogue="\n".join(renderer.body(epilogue)),
    )
    return Source(signature, text)


def _staged_value(kernel: Contraction) -> UOp:
    """The product, or its rounding to 16 bits if that is all that the stores use."""
    first, *others = (node for node in kernel.nodes if kernel.product in node.src)
    rounds = first.op is Ops.CAST and first.dtype in _SIXTEEN_BIT
    return first if rounds and not others else kernel.product


def _epilogue(
    kernel: Contraction,
    target: Target,
    staged: UOp,
    batch: Ranges,
    m: Ranges,
    n: Ranges,
    tiling: Tiling,
) -> tuple[Program, dict[UOp, str]]:
    """The stores of one thread's staged vectors, and the C++ for the variables that place them."""
    rows, columns = tiling.down * TILE_ROWS, tiling.across * tiling.width
    matrix = UOp.variable("the tile's matrix", 0, max_volume(batch) - 1)
    row = UOp.variable("the thread's row", 0, rows - 1 - (_VECTORS - 1) * _ROWS_APART)
    vector = UOp.variable("the thread's vector", 0, columns // _VECTOR - 1)
    whole, ragged = divmod(max_volume(n), _VECTOR)
    column = vector * _VECTOR + lanes(_VECTOR)
    point = Point().at(batch, matrix).at(n, column, None if ragged else vector < whole)
    builder, stores = Builder("epilogue"), []
    read = Intrinsic("staging.read", (_VECTOR,))
    for step in range(0, _VECTORS * _ROWS_APART, _ROWS_APART):
        value = builder.effect(Ops.INTRINSIC, staged.dtype, as_index(step), arg=read)
        stores += point.at(m, row + step).knowing(staged, value).all(kernel.stores)
    builder.store_all(stores)
    return lower(builder.finish(), target), {matrix: "tile.matrix", row: "row", vector: "vector"}


def _coordinates(operand: Operand, batch: Ranges) -> str:
    """C++ for where a tile's matrix is in the operand's tensor map."""
    digits = [
        f"tile.matrix / {max_volume(batch[batch.index(axis) + 1 :])} % {max_volume([axis])}"
        for axis in operand.batch
    ]
    return ", ".join(digits + ["0"] * (RANK - 2 - len(digits)))
