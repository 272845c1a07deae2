"""All that a backend's author needs. A backend imports nothing else of loomgrad's."""

from loomgrad.codegen.accumulate import accumulate, passes_of
from loomgrad.codegen.builder import (
    Accumulator,
    Builder,
    Register,
    is_constant,
    kernel_name,
    lanes,
    multiply_add,
    reduce_lanes,
    scan_lanes,
    scratch,
    shuffle,
    transpose,
)
from loomgrad.codegen.calling import entry_name, scalar_packer
from loomgrad.codegen.cfamily import CFamilyRenderer, CUDAFamilyRenderer
from loomgrad.codegen.claims import NamedKernel
from loomgrad.codegen.classify import classify
from loomgrad.codegen.decompose.functions import with_sign_of
from loomgrad.codegen.decompose.narrow import bits_of
from loomgrad.codegen.lowering import aligned_bytes, lower
from loomgrad.codegen.point import Point
from loomgrad.codegen.strides import accesses_in, stride_of, transposed_loads
from loomgrad.dtype import DType, Scalar, dtypes, unsigned_of
from loomgrad.errors import CompileError, DeviceError
from loomgrad.kernels.key_ranges import first_key_for_tile, keys_for_tile, split_keys
from loomgrad.kernels.loops import store_at
from loomgrad.kernels.online_softmax import weight_of
from loomgrad.kernels.selection import shared_proposals
from loomgrad.kernels.split_k import (
    can_split,
    position_in,
    split_contraction,
    split_passes,
    stores_by_role,
)
from loomgrad.pickling import pickled_as
from loomgrad.plugin.hooks import hookimpl
from loomgrad.plugin.kernels import (
    Attention,
    AttentionBackward,
    Contraction,
    Custom,
    FlashAttention,
    Kernel,
    Map,
    Product,
    Ranges,
    Reduction,
    Scan,
    Scatter,
)
from loomgrad.plugin.programs import Draft, Program, Proposal, Signature, Source
from loomgrad.plugin.protocols import (
    Allocator,
    Call,
    Compiler,
    DeviceInfo,
    Graph,
    Renderer,
    Runtime,
)
from loomgrad.plugin.runtimes import ForkGuard, TrackedGraph
from loomgrad.plugin.subgraphs import Node, Subgraph, Value
from loomgrad.plugin.target import REQUIRED_DTYPES, MatrixUnit, Target
from loomgrad.settings import TC, THREADS
from loomgrad.uop.args import APPROXIMATE, Intrinsic, Size, Span
from loomgrad.uop.formulas import Formulas
from loomgrad.uop.graph import TRUE, UOp, as_index, toposort
from loomgrad.uop.linear import Linear, stride_along
from loomgrad.uop.opcodes import COMPARISON, ELEMENTWISE, TRANSCENDENTAL, Ops
from loomgrad.uop.pattern import PatternMatcher, UPat
from loomgrad.uop.polynomials import exact_quotient, symbolic_stride
from loomgrad.uop.ranges import extent, load, max_volume, store, volume, volume_hint
from loomgrad.uop.scalar import apply_op
from loomgrad.uop.series import horner
from loomgrad.uop.shapes import ceil_div, size_hint, tidy, upper
from loomgrad.uop.simplify import conjunction, conjuncts

# API version 1 knows these by other names.
Chain, Streamed, is_steady = AttentionBackward, FlashAttention, is_constant

__all__ = [
    "Chain",
    "Streamed",
    "is_steady",
    "Accumulator",
    "Allocator",
    "Attention",
    "AttentionBackward",
    "Product",
    "FlashAttention",
    "Builder",
    "CFamilyRenderer",
    "COMPARISON",
    "CUDAFamilyRenderer",
    "Call",
    "CompileError",
    "Compiler",
    "Contraction",
    "Custom",
    "DType",
    "DeviceError",
    "DeviceInfo",
    "Draft",
    "ELEMENTWISE",
    "ForkGuard",
    "Graph",
    "Intrinsic",
    "Kernel",
    "Linear",
    "Map",
    "MatrixUnit",
    "NamedKernel",
    "Node",
    "Subgraph",
    "Value",
    "Ops",
    "PatternMatcher",
    "Point",
    "Program",
    "Proposal",
    "REQUIRED_DTYPES",
    "Ranges",
    "Reduction",
    "Register",
    "Renderer",
    "Runtime",
    "Scalar",
    "Scan",
    "Scatter",
    "Signature",
    "Size",
    "Source",
    "Span",
    "TC",
    "THREADS",
    "TRANSCENDENTAL",
    "APPROXIMATE",
    "TRUE",
    "Target",
    "TrackedGraph",
    "UOp",
    "UPat",
    "accesses_in",
    "accumulate",
    "aligned_bytes",
    "apply_op",
    "as_index",
    "bits_of",
    "can_split",
    "ceil_div",
    "classify",
    "conjunction",
    "conjuncts",
    "dtypes",
    "entry_name",
    "extent",
    "first_key_for_tile",
    "hookimpl",
    "horner",
    "is_constant",
    "kernel_name",
    "keys_for_tile",
    "lanes",
    "load",
    "lower",
    "max_volume",
    "multiply_add",
    "passes_of",
    "pickled_as",
    "position_in",
    "reduce_lanes",
    "scalar_packer",
    "scan_lanes",
    "scratch",
    "shared_proposals",
    "shuffle",
    "split_contraction",
    "split_keys",
    "split_passes",
    "store",
    "store_at",
    "stores_by_role",
    "transpose",
    "stride_along",
    "stride_of",
    "toposort",
    "transposed_loads",
    "unsigned_of",
    "upper",
    "size_hint",
    "tidy",
    "volume_hint",
    "exact_quotient",
    "symbolic_stride",
    "Formulas",
    "volume",
    "weight_of",
    "with_sign_of",
]
