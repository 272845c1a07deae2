"""Programs as WGSL modules. All that they call is in library.wgsl or built in."""

from __future__ import annotations

import re
from collections.abc import Iterator

from loomgrad.backend import DeviceError, Ops, Program, Renderer, dtypes
from loomgrad_webgpu import halves, word_pairs
from loomgrad_webgpu.loop_limit import ceiling_lines
from loomgrad_webgpu.statements import Statements
from loomgrad_webgpu.target import WebGPUTarget

_GROUPS_PER_AXIS = 65535  # what every adapter allows
_MAIN = """fn main(
  @builtin(workgroup_id) place: vec3<u32>, @builtin(local_invocation_index) thread: u32,
) {"""


def grid_of(groups: int) -> tuple[int, int]:
    """Columns and rows of workgroups. The last row may have some to spare."""
    rows = -(-groups // _GROUPS_PER_AXIS)
    return -(-groups // rows), rows


class WGSLRenderer(Renderer):
    def __init__(self, target: WebGPUTarget) -> None:
        self.target = target

    def render(self, program: Program) -> str:
        signature = program.signature
        name = re.sub(r"\W", "_", signature.name, flags=re.ASCII)  # it may be a user's text
        self._check_limits(program, name)
        body = Statements(program, self.target)
        columns, rows = grid_of(signature.groups)
        lines = [
            f"// {name}",
            *ceiling_lines(name, body.loops, signature.variables, self.target.max_iterations),
            *_declarations(program, body),
            "",
            f"@compute @workgroup_size({signature.threads})",
            _MAIN,
            f"  let group = place.x + place.y * {columns}u;",
        ]
        if columns * rows > signature.groups:
            lines.append(f"  if group >= {signature.groups}u {{ return; }}")
        lines += [*body.lines, "}"]
        if any(map(body.is_paired, program.instructions)):
            lines.append(word_pairs.LIBRARY)
        if any(node.dtype is dtypes.float16 for node in program.instructions):
            lines.append(halves.library(self.target.packs_halves))
        return "\n".join(lines)

    def _check_limits(self, program: Program, name: str) -> None:
        target, signature = self.target, program.signature
        if program.index_dtype.itemsize == 8 and not target.has_int64:
            raise DeviceError(
                f"kernel {name} has indices past {dtypes.int32.max:,}, and this WebGPU adapter"
                " has no 64-bit integers"
            )
        for what, needed, limit in (
            ("buffers", len(signature.buffers), target.max_buffers),
            ("bytes of workgroup memory", signature.local_bytes, target.local_bytes),
            ("workgroups", signature.groups, _GROUPS_PER_AXIS**2),
        ):
            if needed > limit:
                raise DeviceError(
                    f"kernel {name} needs {needed:,} {what}, over this WebGPU adapter's"
                    f" limit of {limit:,}"
                )


def _declarations(program: Program, body: Statements) -> Iterator[str]:
    signature = program.signature
    fields = ["zeros", *(f"scalar{number}" for number in range(len(signature.variables)))]
    yield f"struct Arguments {{ {', '.join(f'{field}: vec2<u32>' for field in fields)} }}"
    yield "@group(0) @binding(0) var<uniform> arguments: Arguments;"
    for binding, memory in enumerate(signature.buffers, 1):
        array, access = body.arrays[memory], "read_write" if memory in signature.written else "read"
        declaration = f"var<storage, {access}> {array.name}: array<{array.cell}>;"
        yield f"@group(0) @binding({binding}) {declaration}"
    for memory, array in body.arrays.items():
        if memory.op is Ops.LOCAL:
            cells = -(-memory.arg.size // array.count)
            yield f"var<workgroup> {array.name}: array<{array.cell}, {cells}>;"
