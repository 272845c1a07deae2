"""What a device can do, as data. The core lowers kernels to this and never asks for a name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from loomgrad.dtype import DType, dtypes
from loomgrad.uop.opcodes import Ops

REQUIRED_DTYPES = frozenset(
    {dtypes.bool, dtypes.float32, *(dtype for dtype in dtypes.ints if dtype.itemsize <= 4)}
)

# For each thread of a subgroup, the (row, column) of each element that it holds.
Fragment: TypeAlias = tuple[tuple[tuple[int, int], ...], ...]


@dataclass(frozen=True)
class MatrixUnit:
    """A tensor core instruction: a subgroup adds an m×k by k×n product to an m×n accumulator.

    With `reduced_precision`, operands lose bits, so the unit is used only under `ALLOW_TF32`.
    """

    name: str
    m: int
    n: int
    k: int
    operand: DType
    accumulator: DType
    a_layout: Fragment
    b_layout: Fragment
    c_layout: Fragment
    reduced_precision: bool = False

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Target:
    """Two devices with equal targets run the same binaries.

    `make pin` writes the backend guide's table from these fields.
    """

    arch: str
    """The instruction set, in the backend's own words."""
    native_dtypes: frozenset[DType] = REQUIRED_DTYPES
    """What the renderer handles. For a narrow float that is moves, literals, `WHERE`, bitcasts, and
    casts to and from float32."""
    emulated_dtypes: frozenset[DType] = frozenset()
    """Narrow floats that the core keeps in unsigned integers. Any other dtype is refused."""
    native_functions: frozenset[Ops] = frozenset()
    """The float32 transcendentals that the renderer has. The core expands the others."""
    vector_bytes: int = 4
    """One thread's widest register or access: 16 on most GPUs. From 16 on, a target with one thread
    gets the SIMD templates."""
    vector_registers: int = 16
    """How many such registers a thread may fill: a CPU's real number, 64 for a desktop GPU, and 32
    for a mobile one. Tiles grow with it, and spill if it is too high."""
    max_threads: int = 1
    """Threads in a workgroup. Above 1, the GPU templates apply."""
    subgroup_size: int = 1
    """Threads that `SUBGROUP_XOR` and `MMA` span: a power of two, up to `max_threads`."""
    groups_can_wait: bool = False
    """Whether workgroups start in order and keep running. If so, long scans take one pass, by
    `PUBLISH` and `AWAIT`."""
    local_bytes: int = 0
    """A workgroup's `LOCAL` memory, or a single thread's scratchpad."""
    cores: int = 1
    """Cores or multiprocessors, over which workgroups are spread."""
    cache_bytes: int = 1 << 20
    """The cache in which a core can keep a block of an operand."""
    max_buffers: int = 30
    """Buffer arguments of one function."""
    max_buffer_bytes: int | None = None
    """The largest buffer."""
    divisible_memory: bool = False
    """Whether the allocator has `part`, so that large temporaries can share one allocation."""
    prologue_ops: int = 0
    """How much arithmetic may be fused into a contraction's operand: 3 where operands are packed
    once, as on a CPU, and 0 where each tile loads them again, as on a GPU. Above 0, any amount may
    also be, to widen a packed operand for up to four rows."""
    attention_width: int = 0
    """The widest head for which attention, and each of its gradients, is one kernel: 64 with 16 KiB
    of local memory, 128 with 32 KiB, and 256 with 96 KiB. It needs workgroups or vectors."""
    attention_queries: int = 2
    """The fewest queries for which attention is one kernel."""
    channels_last: bool = False
    """Whether temporaries around a convolution are stored with their channels last."""
    matrix_units: tuple[MatrixUnit, ...] = ()
    """Its `MatrixUnit`s."""
    computes: bool = True
    """False for a device that only counts: its buffers hold nothing and read as zeros."""
    packs_weights: bool = False
    """Whether contractions are told which operands are constants, to prepack them."""
    max_groups: int = 2**31 - 1
    """Workgroups in one launch. Where a draft has more, each takes several in turn."""
    finds_races: bool = False
    """Whether a tile kernel runs twice, to find an element that it stores twice."""
    async_copies: bool = False
    """Whether it has `COPY_ASYNC`. Tiles then load several steps ahead, and take no registers."""
    loads_matrices: bool = False
    """Whether it has `LOAD_MATRICES`, for matrix units whose operands are such blocks."""
    bank_bytes: int = 0
    """The width of all `LOCAL` memory's banks. With it, matrix units' tiles are swizzled instead of
    padded."""
    barriers_order_globals: bool = False
    """Whether a `BARRIER` also shows a workgroup its own `GLOBAL` stores. If so, a factorisation
    need not fit in `LOCAL` memory to be one kernel."""
    image_dtypes: frozenset[DType] = frozenset()
    """The dtypes of buffers that it can read as images, which products do under `IMAGE=1`."""
    max_image_texels: int = 0
    """The texels, of four elements each, in the largest image."""
    attention_dropout: bool = False
    """Whether its kernels for `Attention` apply `kept`, as the core's for workgroups do. If not,
    attention with dropout takes two passes."""

    @property
    def has_workgroups(self) -> bool:
        return self.max_threads > 1

    def supports(self, dtype: DType) -> bool:
        return dtype in self.native_dtypes or dtype in self.emulated_dtypes
