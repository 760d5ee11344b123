"""Writes the reference in docs/api.md, from the signatures and docstrings of the public names."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import braze
from braze.package.model import Model, State

PAGE = Path(__file__).parents[1] / "docs/api.md"
MARK = "<!-- reference -->\n"


def prose(text):
    """A docstring as Markdown, in which the arguments are a list."""
    text = re.sub(r"(?m)^(Args|Returns|Raises):\n", r"\1:\n\n", inspect.cleandoc(text or ""))
    text = re.sub(r"(?m)^    ([\w, ]+): ", r"- `\1`: ", text)
    return re.sub(r"(?m)^ {4,}", "  ", text).replace("Args:", "Arguments:")


def heading(prefix, node):
    """A call of a function, with defaults and without types."""
    arguments = node.args
    for each in (x for x in ast.walk(arguments) if isinstance(x, ast.arg)):
        each.annotation = None
    return f"{prefix}({re.sub(r'^self(, /)?(, )?', '', ast.unparse(arguments))})"


def members(node):
    """A row for each field, property and method, with the text that follows or opens it."""
    for each, after in zip(node.body, [*node.body[1:], None], strict=True):
        if isinstance(each, ast.AnnAssign):
            own = each.target.id
            label = own + (
                f" = {ast.unparse(each.value)}" if isinstance(each.value, ast.Constant) else ""
            )
            text = after.value.value if isinstance(after, ast.Expr) else ""
            text = f"`{ast.unparse(each.annotation)}`. {text}".strip()
        elif isinstance(each, ast.FunctionDef):
            own, text = each.name, ast.get_docstring(each) or ""
            is_property = any("property" in ast.unparse(x) for x in each.decorator_list)
            label = own if is_property else heading(own, each)
        else:
            continue
        if not own.startswith("_"):
            yield f"| `{label}` | {' '.join(text.split()).replace('|', chr(92) + '|')} |\n"


def section(name, item):
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(item))).body
    text = f"\n{prose(ast.get_docstring(node))}\n" * bool(ast.get_docstring(node))
    if isinstance(node, ast.FunctionDef):
        return f"\n### `{name}`\n\n`{heading(name, node)}`\n{text}"
    rows = "".join(members(node)) if item is not braze.Options else ""
    return f"\n### `{name}`\n{text}" + f"\n| Member | |\n| --- | --- |\n{rows}" * bool(rows)


def page():
    parts = [PAGE.read_text().partition(MARK)[0], MARK]
    for module in (braze, braze.matmul):
        parts.append(f"\n## `{module.__name__}`\n")
        items = {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
        items |= {"Model": Model, "State": State} if module is braze else {}
        parts += (
            section(name, x)
            for name, x in items.items()
            if inspect.isroutine(x) or inspect.isclass(x)
        )
    return "".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
