"""The project's header, its table of inputs and weights, and its example."""

from __future__ import annotations

import json
from collections.abc import Iterator

import torch
from torch import Tensor

from braze.ir.signature import Dynamic, Operand, Signature
from braze.package import archs, weights
from braze.package.contents import Contents
from braze.package.standalone import spelling
from braze.package.standalone.spelling import Embedded, Files, filled
from braze.runtime import codec

EXAMPLE_SIZE = 2  # for each dynamic size, if its range allows


def interface_files(contents: Contents, name: str) -> Files:
    signature, embedded = contents.signature, Embedded()
    always_linked = contents.named_weights(state=False)
    rows = [weight_row(x, always_linked.get(x.name), embedded) for x in signature.weights]
    targets = [target_symbol(name, choice) for choice in archs.choices(contents.programs)]
    ranges = (f"{{{r.low}, {'INT64_MAX' if r.high is None else r.high}}}" for r in signature.sizes)
    header = filled(
        "model.h",
        name,
        interface="\n".join(f"// {line}" for line in _described(signature)),
        inputs=len(signature.inputs),
        outputs=len(signature.outputs),
        device=spelling.device(contents.device),
    )
    source = filled(
        "model.c",
        name,
        declarations=f"extern const braze_target {', '.join(targets)};\n{embedded}".rstrip(),
        sizes=spelling.items("braze_range", ranges),
        input_operands=spelling.items(
            "braze_operand", map(_row, signature.inputs), one_a_line=True
        ),
        weight_operands=spelling.items("braze_operand", rows, one_a_line=True),
        targets=spelling.items("braze_target *const", (f"&{target}" for target in targets)),
    )
    examples = "\n".join(f"      {_example(x, signature)},  // {x.name}" for x in signature.inputs)
    example = filled("example.c", name, examples=examples)
    files = {f"{name}.h": header, f"{name}.c": source, f"{name}_example.c": example}
    return files | embedded.files


def target_symbol(name: str, choice: archs.Choice) -> str:
    return f"{name}_{choice.arch}{'_ptx' * choice.from_ptx}"


def weight_row(operand: Operand, linked: Tensor | None, embedded: Embedded) -> str:
    if linked is not None:
        data = codec.storage_bytes(linked.contiguous())
        return _row(operand, f".data = {embedded.add('constants', 'constant', 'bin', data)}")
    assert operand.dtype is not None
    key, dtype = (
        spelling.text(json.dumps(word, ensure_ascii=False))
        for word in (operand.name, weights.dtype_name(operand.dtype))
    )
    return _row(operand, f".key = {key}", f".stored_dtype = {dtype}")


def _row(operand: Operand, *others: str) -> str:
    extents = (
        f"{{{n}}}" if isinstance(n, int) else f"{{{n.offset}, {n.scale}, {n.size}}}"
        for n in operand.shape
    )
    fields = [
        spelling.text(operand.name),
        spelling.text(str(operand)),
        spelling.dtype(operand.dtype or torch.int64),
        spelling.device(operand.device),
        spelling.items("braze_extent", extents),
        spelling.items("int64_t", operand.order),
        *[".is_number = 1"] * (operand.dtype is None),
        *[".is_mutated = 1"] * operand.mutated,
    ]
    return f"{{{', '.join([*fields, *others])}}}"


def _described(signature: Signature) -> Iterator[str]:
    for k, x in enumerate(signature.inputs):
        yield f"inputs[{k}]   {x.name}: {x}{', mutated' * x.mutated}"
    yield from (f"outputs[{k}]  {output}" for k, output in enumerate(signature.outputs))
    yield from (f"s{k} is {limits}" for k, limits in enumerate(signature.sizes))


def _example(operand: Operand, signature: Signature) -> str:
    def extent(n: int | Dynamic) -> str:
        if isinstance(n, int):
            return str(n)
        limits = signature.sizes[n.size]
        return str(n.scale * (EXAMPLE_SIZE if EXAMPLE_SIZE in limits else limits.low) + n.offset)

    sizes = f"(int64_t[]){{{', '.join(map(extent, operand.shape))}}}" if operand.shape else "NULL"
    if operand.dtype is None:
        return f"{{{sizes}, BRAZE_INT64, BRAZE_CPU}}"
    dtype, device = spelling.dtype(operand.dtype), spelling.device(operand.device)
    return f"zeros({dtype}, {device}, {len(operand.shape)}, {sizes})"
