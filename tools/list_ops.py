"""Writes the table of lowered ops in docs/ops.md, from the lowering rules."""

from pathlib import Path

from braze import lower
from braze.frontend import nodes
from braze.frontend.tracing.complex_formulas import ARITHMETIC, LINEAR

PAGE = Path(__file__).parents[1] / "docs/ops.md"
HEADER = "| Rules | ATen ops |\n| --- | --- |\n"
LISTED_FORMS = ("attention.jagged", "attention.sdpa", "experts", "products", "views")


def is_listed(op):
    return nodes.is_builtin(op) or str(op).startswith("quantized_decomposed.")


def row(file, ops):
    names = sorted({nodes.op_name(op).split(".")[1] for op in ops if is_listed(op)})
    return (
        f"| [`{Path(file).stem}`](../src/braze/{file}) | {', '.join(f'`{x}`' for x in names)} |\n"
    )


def page():
    tables = {f"lower.{x}": lower.RULES.of(x) for x in lower.RULES.patterns}
    tables |= {f"lower.{x}": lower.FORMS.of(x) for x in LISTED_FORMS}
    tables["frontend.tracing.complex_formulas"] = {*ARITHMETIC, *LINEAR}
    files = {name.replace(".", "/") + ".py": ops for name, ops in tables.items()}
    rows = sorted(row(file, ops) for file, ops in files.items())
    return PAGE.read_text().partition(HEADER)[0] + HEADER + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page())
