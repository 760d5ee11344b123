"""One architecture's Program as C tables."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from torch import Tensor

from braze import sizes
from braze.errors import Unstorable
from braze.hardware import AMX
from braze.ir.program import Binary, KernelSlot, Program, steps_of
from braze.ir.signature import Operand
from braze.package import archs
from braze.package.contents import Contents, as_ptx
from braze.package.standalone import spelling
from braze.package.standalone.calls import statements
from braze.package.standalone.interface import target_symbol, weight_row
from braze.package.standalone.spelling import Embedded, Files, filled


def program_files(contents: Contents, arch: str, name: str) -> Files:
    program, embedded = contents.programs[arch], Embedded()
    targets = [_target(program, choice, name, embedded) for choice in archs.choices([arch])]
    constants = [_constant(slot, x, embedded) for slot, x in program.constants.items()]
    steps = (
        f"    BRAZE_{step.name}, {', '.join(map(spelling.integer, (len(operands), *operands)))},"
        for step, operands in steps_of(program.code)
    )
    registers = " ".join(f"{spelling.integer(number)}," for number in program.registers)
    source = filled(
        "program.c",
        name,
        arch=arch,
        embedded=embedded,
        calls="\n".join(f"    case {k}: {line}" for k, line in enumerate(statements(program))),
        code="\n".join(steps),
        registers=textwrap.indent(textwrap.fill(registers, 96, break_on_hyphens=False), "    "),
        slots=program.slots,
        inputs=_ports(program.inputs),
        outputs=_ports(program.outputs),
        functions=spelling.items("char *const", map(spelling.text, program.functions)),
        constants=spelling.items("braze_constant", constants, one_a_line=True),
        targets="".join(targets).rstrip(),
    )
    return {f"{name}_{arch}.c": source, **embedded.files}


def _ports(numbers: Sequence[int]) -> str:
    pairs = zip(numbers[::2], numbers[1::2], strict=True)
    return spelling.items("braze_port", (f"{{{int(cell)}, {index}}}" for cell, index in pairs))


def _constant(slot: int, tensor: object, embedded: Embedded) -> str:
    if not isinstance(tensor, Tensor):
        raise Unstorable(f"it holds a Python object, of type {type(tensor).__qualname__}")
    length = sizes.span(tensor.shape, tensor.stride())
    assert isinstance(length, int)
    storage = Operand("a constant", tensor.dtype, tensor.device, (length,), (0,))
    row = weight_row(storage, tensor.as_strided((length,), (1,)), embedded)
    layout = (spelling.items("int64_t", numbers) for numbers in (tensor.shape, tensor.stride()))
    return f"{{{slot}, {row}, {', '.join(layout)}}}"


def _target(program: Program, choice: archs.Choice, name: str, embedded: Embedded) -> str:
    symbol = target_symbol(name, choice)
    slots = (as_ptx(program) if choice.from_ptx else program).kernels
    rows = [f"    [{k}] = {_binary(x, embedded)}," for k, x in enumerate(slots) if x.binary]
    lines = ["", f"static const braze_binary {symbol}_binaries[{len(slots) + 1}] = {{", *rows, "};"]
    lines.append(f"static braze_kernel {symbol}_kernels[{len(slots) + 1}];\n")
    if cards := choice.capabilities:
        needs = f"NULL, {{{cards[0]}, {cards[-1]}}}"
    else:
        tests = " && ".join(
            "braze_request_tiles()" if x == AMX else f'__builtin_cpu_supports("{x}")'
            for x in choice.features
            if x != "f16c"
        )
        lines.append(f"static int suits_cpu(void) {{ return {tests or 1}; }}\n")
        needs = "suits_cpu, {0}"
    fields = f'"{choice}", {needs}, &compiled, {symbol}_binaries, {symbol}_kernels'
    return "\n".join([*lines, f"const braze_target {symbol} = {{{fields}}};", ""])


def _binary(slot: KernelSlot, embedded: Embedded) -> str:
    binary = slot.binary
    assert isinstance(binary, Binary)
    is_elf = binary.image.startswith(b"\x7fELF")
    suffix = "so" if not binary.threads else "cubin" if is_elf else "ptx"
    image = embedded.add("kernels", slot.name, suffix, binary.image)
    faults = spelling.items("char *const", (spelling.text(fault.message) for fault in slot.faults))
    launch = f'"{binary.symbol}", {binary.threads}, {binary.shared_bytes}, {binary.overlaps:d}'
    return f"{{{image}, {image}_end, {launch}, {faults}}}"
