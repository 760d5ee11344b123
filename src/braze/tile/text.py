"""What both printers need: indented lines, names for nodes, and the spelling of sizes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping

from braze import sizes
from braze.ir.expr import Apply, Dot, Expr, Fold, Load
from braze.ir.tile import OnlineSum
from braze.sizes import Atom, Binary, Div, Leaf, Mod, Size


class Text:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._indent = 0
        self._names: dict[Expr, str] = {}

    def line(self, text: str) -> None:
        self._lines.append("    " * self._indent + text if text else "")

    def gap(self) -> Callable[[str], None]:
        """A function that puts a line here, for one that depends on the lines after it."""
        position, indent = len(self._lines), "    " * self._indent
        return lambda text: self._lines.insert(position, indent + text)

    @contextlib.contextmanager
    def block(self, opening: str, closing: str | None = None) -> Iterator[None]:
        self.line(opening)
        self._indent += 1
        yield
        self._indent -= 1
        if closing is not None:
            self.line(closing)

    def name(self, node: Expr) -> str:
        """Says what the node is, and is unique in the kernel."""
        if node not in self._names:
            self._names[node] = f"{_kind(node)}_{len(self._names)}"
        return self._names[node]

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"


def _kind(node: Expr) -> str:
    if isinstance(node, Apply):
        return node.op.name
    if isinstance(node, Fold) and not isinstance(node, Dot | OnlineSum):
        return node.monoid.name
    return node.value.name if isinstance(node, Load) else type(node).__name__.lower()


def spell_size(
    size: Size,
    leaf: Callable[[Leaf], str],
    functions: Mapping[type[Binary], str],
    truncating: Mapping[type[Binary], str],
) -> str:
    """`functions` spells each kind of atom; `truncating` a division with no negative operand."""

    def operand(part: Size) -> str:
        text = spell_size(part, leaf, functions, truncating)
        return (
            text if isinstance(part, Atom) or (isinstance(part, int) and part >= 0) else f"({text})"
        )

    def atom_text(atom: Atom) -> str:
        if isinstance(atom, Leaf):
            return leaf(atom)
        assert isinstance(atom, Binary)
        plain = isinstance(atom, Div | Mod) and sizes.proves_le(0, atom.left)
        table = truncating if plain and sizes.proves_le(0, atom.right) else functions
        return table[type(atom)].format(operand(atom.left), operand(atom.right))

    return sizes.spell(size, {atom: atom_text(atom) for atom in sizes.atoms_of(size)})
