"""The operations, and the groups that rules name them by."""

from enum import IntEnum, auto

from loomgrad.pickling import loader, reduction


class Ops(IntEnum):
    """What a node does. Comments give the sources, then the `arg`."""

    # At every stage.
    SINK = auto()  # (*roots)
    CONST = auto()  # the value
    DEFINE_VAR = auto()  # Var: a scalar that is given at launch
    IOTA = auto()  # (n,): the indices 0..n-1, as a tensor or as the lanes of a vector

    # Elementwise. Sources broadcast as NumPy's do.
    CAST = auto()
    BITCAST = auto()  # between dtypes of one width
    NEG = auto()
    ABS = auto()
    RECIP = auto()
    SQRT = auto()
    TRUNC = auto()
    FLOOR = auto()
    ROUND = auto()  # ties to even
    EXP = auto()
    EXP2 = auto()
    LOG = auto()
    LOG2 = auto()
    SIN = auto()
    COS = auto()
    ATAN = auto()
    TANH = auto()
    SIGMOID = auto()
    ERF = auto()
    ADD = auto()
    SUB = auto()
    MUL = auto()
    FDIV = auto()
    POW = auto()
    FMOD = auto()  # the float remainder, with the dividend's sign
    LOGADDEXP = auto()  # log(exp(a) + exp(b)); always expanded, so no renderer sees it
    MAX = auto()  # NaN if either is
    MIN = auto()
    IDIV = auto()  # truncates; 0 for a zero divisor
    MOD = auto()  # has the dividend's sign; 0 for a zero divisor
    FLOORDIV = auto()  # indices only, with a positive divisor
    FLOORMOD = auto()
    QUOTIENT = auto()  # the machine's IDIV: programs use it only where it cannot trap
    REMAINDER = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHL = auto()  # by less than the width
    SHR = auto()  # arithmetic for signed dtypes
    CMPLT = auto()
    CMPLE = auto()
    CMPEQ = auto()
    CMPNE = auto()
    WHERE = auto()  # (condition, if_true, if_false)
    MULACC = auto()  # a * b + c, rounded once or twice

    # Tensor graphs.
    BIND = auto()  # (DEFINE_VAR, CONST)
    BUFFER = auto()  # (expression?): one version of a tensor's storage
    PARAM = auto()  # Param: an input of a schedule
    EMPTY = auto()  # the shape; its elements are unspecified
    RESHAPE = auto()  # (x), the shape
    PERMUTE = auto()  # (x), the order
    EXPAND = auto()  # (x), the shape
    SHRINK = auto()  # (x), a Slice for each axis
    PAD = auto()  # (x), a Padding for each axis; fills with zeros
    UNFOLD = auto()  # (x), Window: appends an axis that runs within each window
    REDUCE_AXIS = auto()  # (x), Along: keeps the axes, with size 1
    NAMED = auto()  # (*operands), Named: the first result of a named operation
    RESULT = auto()  # (a NAMED, perhaps moved), a number: another of its results
    SCAN = auto()  # (x), Along: inclusive
    GATHER = auto()  # (x, *indices): picks on the leading axes; zero where out of range
    SCATTER = auto()  # (x, values, *indices), the combining op or None: x with picks changed
    UPDATE = auto()  # (x, movement ops over an EMPTY like x, value): x with that view replaced
    CUSTOM = auto()  # (*buffers), CustomKernel: one of the buffers after a user's kernel ran
    CALL = auto()  # (*buffers), PluginCall: a new buffer that a plugin's function fills
    COPY = auto()  # (x), the device or devices to move it to, or to compute it on if it has none
    SPLIT = auto()  # (x), the axis that its devices share out, or None for each to have it all
    CONTIGUOUS = auto()  # (x): x, materialized
    DETACH = auto()  # (x)
    CHECK = auto()  # (x, flag), Check: x, whose results are an error unless the flag is zero
    CUSTOM_GRADIENT = auto()  # (value, *inputs), the VJP rule that gives the inputs' gradients

    # Kernels and programs.
    GLOBAL = auto()  # Memory: a buffer argument
    RANGE = auto()  # (size), Axis
    LOAD = auto()  # (memory, offset, gate), Span or None: zero where the gate is false
    STORE = auto()  # (memory, offset, gate, value), Span or None
    REDUCE = auto()  # (value, *ranges), the combining op or a NamedReduction; kernels only
    PREFIX = auto()  # (value, range), the combining op: REDUCE so far; kernels only

    # Programs.
    LOCAL = auto()  # Memory that a workgroup shares
    PRIVATE = auto()  # Memory of one thread
    GROUP_ID = auto()  # the number of workgroups
    THREAD_ID = auto()  # the number of threads in a workgroup
    IF = auto()  # (condition)
    END = auto()  # (RANGE or IF)
    BARRIER = auto()  # all threads of the workgroup meet, and see each other's LOCAL stores
    SHUFFLE = auto()  # (a, b), Shuffle: one pick gives a scalar
    SUBGROUP_XOR = auto()  # (x), a mask: x from the thread whose id differs by the mask
    MMA = auto()  # (a, b, c), the MatrixUnit: this thread's share of a tensor core's a @ b + c
    PREFETCH = auto()  # (memory, offset): a hint, which may be out of range
    PUBLISH = auto()  # (memory, offset, word): a uint64 store that later workgroups see, whole
    AWAIT = auto()  # (memory, offset): that word, once it is not zero
    INTRINSIC = auto()  # (*operands), Intrinsic: something only its backend can render
    COPY_ASYNC = auto()  # (memory, offset, gate, LOCAL, offset), the lanes: starts an aligned copy
    COPY_COMMIT = auto()  # makes a group of this thread's copies since the last
    COPY_WAIT = auto()  # a number: waits for all but so many of this thread's latest groups
    LOAD_MATRICES = auto()  # (LOCAL, offset), Matrices: a subgroup reads blocks, as ldmatrix does

    RECIPROCAL = RECIP
    CDIV = IDIV
    CMOD = MOD

    def __repr__(self) -> str:
        return f"Ops.{self.name}"

    __str__ = __repr__

    def __reduce_ex__(self, _protocol: object) -> tuple[object, ...]:
        return reduction("op", name=self.name)  # the numbers change when an op is added


loader("op")(lambda name: Ops[name])


def _between(first: Ops, last: Ops) -> frozenset[Ops]:
    return frozenset(op for op in Ops if first <= op <= last)


UNARY = _between(Ops.NEG, Ops.ERF)
TRANSCENDENTAL = _between(Ops.EXP, Ops.ERF) | {Ops.POW, Ops.FMOD}
BINARY = _between(Ops.ADD, Ops.CMPNE)
COMPARISON = _between(Ops.CMPLT, Ops.CMPNE)
ALU = _between(Ops.NEG, Ops.MULACC)
ELEMENTWISE = ALU | {Ops.CAST, Ops.BITCAST}
COMMUTATIVE = frozenset(
    {Ops.ADD, Ops.MUL, Ops.MAX, Ops.MIN, Ops.AND, Ops.OR, Ops.XOR, Ops.CMPEQ, Ops.CMPNE}
)
MOVEMENT = _between(Ops.RESHAPE, Ops.UNFOLD)
SIZED = frozenset({Ops.IOTA, Ops.EMPTY, Ops.RESHAPE, Ops.EXPAND, Ops.SHRINK, Ops.PAD})
MEMORY = frozenset({Ops.GLOBAL, Ops.LOCAL, Ops.PRIVATE})
