"""The steps that random programs are made of, as templates of Python.

`{x}` is a tensor. `{y}` and `{z}` broadcast with it, `{s}` has its shape, `{w}` is any tensor, and
`{o}` broadcasts to `{x}` without sharing its storage. `{d}` and `{e}` are different dimensions of
`{x}`, `{dims}` some of them, `{n}` the size of `{d}`, and `{at}` what precedes `{d}` in an index.
"""

import enum
from dataclasses import dataclass

import torch


class Kind(enum.Enum):
    """What a step does to rounding errors, which decides the operands that it may have."""

    EXACT = enum.auto()  # adds none to small integers
    KINKED = enum.auto()  # the same, but its gradient jumps
    SHARP = enum.auto()  # the same, but its value jumps
    SMOOTH = enum.auto()  # takes floats, and adds some


@dataclass(frozen=True)
class Family:
    weight: int
    kind: Kind
    text: str  # templates, between semicolons or on lines of their own
    mutates: bool = False

    @property
    def templates(self):
        return [part.strip() for part in self.text.replace(";", "\n").splitlines() if part.strip()]


def spread(ids, x, dim):
    """Indices along `dim`, with the shape of `x`. They repeat."""
    positions = torch.arange(x.numel(), device=x.device) % ids.shape[0]
    return ids[positions].view(x.shape) % x.shape[dim]


def rotation(ids, n):
    """Each of `range(n)` once, in an order that depends on data."""
    return (torch.arange(n, device=ids.device) + ids[0]) % n


def like(y, x):
    return y.to(x.dtype, copy=True).expand_as(x)


def pair(real, imag):
    return torch.complex(real.float(), imag.float())


HELPERS = {"torch": torch, "F": torch.nn.functional}
HELPERS |= {helper.__name__: helper for helper in (spread, rotation, like, pair)}

_VIEWS = """
    {x}.transpose({d}, {e}); {x}.transpose({d}, {e}).contiguous(); {x}.movedim({d}, -1)
    {x}[{at}1:]; {x}[{at}:-1]; {x}[{at}::2]; {x}[{at}1::3]; {x}[{at}{n} // 2:]; {x}[{at}-1]
    {x}.select({d}, {n} // 2); {x}.unsqueeze({d}); {x}.squeeze({d}); {x}.flatten()
    {x}.flatten({d}); {x}.flatten(0, {d}); {x}.reshape({n}, -1); {x}.reshape(-1, {n})
    {x}.unflatten({d}, ({k}, -1)); {x}.unflatten({d}, (-1, {k})); {x}.reshape({x}.shape[::-1])
    {x}.unsqueeze({d}).expand(*{x}.shape[:{d}], {k}, *{x}.shape[{d}:]); {x}.expand_as({y})
    {x}.diagonal({j}, {d}, {e}); {x}.unfold({d}, {k}, 2); {x}.chunk(2, {d}); {x}.detach()
"""
_MOVES = """
    torch.cat([{x}, {s}], {d}); torch.cat([{s}, {x}[{at}1:], {x}], {d}); torch.cat([{x}, {w}], {d})
    torch.cat([{x}[{at}{n} // 2:], -{x}[{at}:{n} // 2]], {d}); torch.cat([{x}, {s}] * 5, {d})
    torch.cat([{x}.flatten(), {w}.flatten()]); torch.stack([{x}, {s}], {d})
    torch.stack([{x}, {s}, {x}], -1); {x}.flip({dims}); {x}.roll({j}, {d}); {x}.roll({k})
    {x}.repeat_interleave({k}, {d}); {x}.tile({k}); {x}.tril({j}); {x}.triu({j}); {x}.clone()
    F.pad({x}, ({k}, {j}), value=1); F.pad({x}, (0, 1, {j}, {k}))
    F.pad({x}, (1, 2), mode='reflect'); F.pad({x}, (2, 1), mode='replicate')
"""
_ARITHMETIC = """
    {x} + {y}; {x} + {y}; {x} - {y}; {x} * {y}; {x} * {y}; {x} + {k}; {x} * {j}; -{x}; {k} - {x}
    {x} * {x}; torch.add({x}, {y}, alpha={k}); torch.addcmul({x}, {y}, {z})
    {x}.to({float}, copy=True); {x}.to({float}, copy=True); torch.ones_like({x})
    {x} + torch.arange({x}.shape[-1], device={x}.device) % 3
    {x}.unsqueeze(-1) * {x}.flatten()[:{k}]
"""
_LISTS = """
    torch._foreach_add([{x}, {w}], [{s}, {w}]); torch._foreach_mul([{x}, {s}, {w}], {k})
    torch._foreach_neg([{x}, {w}, {y}, {z}]); [t + 1 for t in ({x}, {y}, {w})]
    torch._foreach_addcmul([{x}, {w}], [{s}, {w}], [{x}, {w}]); [t.sum() for t in ({x}, {y}, {w})]
    [t * {k} for t in {x}.flatten().tensor_split([2, 5, 9, 14])]
    [t.add(k + 2) for k, t in enumerate({x}.split(1 + {n} // 6, {d}))]
    [t.sum({e}) for t in {x}.split(1 + {n} // 6, {d})]
    torch._foreach_add([{x}[{at}k:].clone() for k in range(5)], {j})
    [t.flatten()[k:].sum() for k, t in enumerate(({x}, {y}, {z}, {w}, {x}))]
"""
_SUMS = """
    {x}.sum({dims}, {keep}); {x}.sum({d}, True); {x}.sum(-1, True); {x}.sum(0); {x}.sum()
    [{x}.sum({d}, {keep}), {x}.sum({e})]; [{x}.sum(-1, True), {x}.sum(0), {x}.sum()]
    [{x} - {x}.sum(-1, True), {x}.sum(0)]; {x} - {x}.sum({dims}, True); {x}.cumsum({d})
    {x}.sum({dims}, dtype={float}); {x}.flatten(0, -2).sum(0); {x}.mT @ {s}
    torch.cat([{x} - {x}.sum(-1, True), {s}], {d})
"""
_PRODUCTS = """
    F.linear({x}, {s}.reshape(-1, {x}.shape[-1])[:5]); torch.cdist({x}.float(), {s}.float(), 1.0)
    F.conv1d({x}.reshape(1, {n}, -1), like({y}, {x}).reshape(1, {n}, -1)[..., :2], padding=1)
    F.conv2d({x}.flatten(0, -3)[:, None], {s}.flatten(0, -3)[:3, None, :2, :2], None, {k}, 1)
    torch.view_as_real(pair({x}, {s}) * pair({s}, {x}).conj()); (pair({x}, {s}) * 2j + {y}).imag
    torch.view_as_real(pair({x}, {s}).transpose({d}, {e}).sum({d}) - {k})
"""
_CROSSINGS = """
    [{x}.sum({d}), {x}.sum({e})]; [{x}.sum(-1), {x}.flatten(0, -2).sum(0)]
    [({x} * {y}).sum(-1), ({x} + {z}).flatten(0, -2).sum(0) * {k}]
    [{x} * ({x} * {y}).sum(-1, True), {x}.flatten(0, -2).sum(0), ({x} * {y}).flatten(0, -2).sum(0)]
    [{x} - {x}.flatten(1).sum(1).view(-1, *[1] * ({x}.ndim - 1)), {x}.sum(0)]
    [{x}.cumsum(-1), {x}.flatten(0, -2).sum(0)]; ({x} + 1).mT @ ({s} * 2)
"""
_SCATTERS = """
    {x}.index_select({d}, ids % {n}); {x}[{at}ids % {n} - {n}]; {x}[ids % {x}.shape[0], :1]
    {x}.gather({d}, spread(ids, {x}, {d})); F.embedding(ids % {x}.shape[0], {x})
    {x}.scatter_add({d}, spread(ids, {x}, {d}), like({y}, {x}))
    {x}.index_add({d}, spread(ids, {x}.movedim({d}, 0).reshape({n}, -1)[:, 0], 0), like({y}, {x}))
    {x}.index_copy({d}, rotation(ids, {n}), like({y}, {x})); {x}.index_fill({d}, ids % {n}, {j})
    {x}.index_put([ids % {x}.shape[0]], like({o}, {x})[0], accumulate=True)
    {x}.scatter({d}, spread(ids, {x}, {d})[{at}:2], {k})
    {x}.slice_scatter(like({y}, {x})[{at}1::2], {d}, 1, None, 2)
    {x}.select_scatter(like({y}, {x})[{at}0], {d}, -1)
"""
_MUTATIONS = """
    {x}.add_({o}); {x}.mul_({o}); {x}.copy_({o}); {x}.neg_(); {x}.sub_({k}); {x}[{at}1:].zero_()
    {x}[{at}::2].add_({k}); {x}[{at}0].fill_({j}); {x}.transpose({d}, {e})[0].mul_({j})
    {x}.copy_({x}.flip({d})); {x}.copy_({x}.transpose({d}, {e}).clone()); {x}.copy_({x}.roll(1))
    {x}[{at}1:].copy_({x}[{at}:-1].clone()); {x}.sub_({x}.sum({d}, True))
    {x}.diagonal(0, {d}, {e}).add_({k}); {x}.view(-1)[{k}:].neg_()
    {x}.index_copy_({d}, rotation(ids, {n}), like({y}, {x})); {x}.index_fill_({d}, ids % {n}, {k})
    {x}.scatter_add_({d}, spread(ids, {x}, {d}), like({y}, {x}))
    {x}.index_put_([rotation(ids, {x}.shape[0])[:2]], like({y}, {x})[0])
    torch._foreach_add_([{x}], [like({y}, {x})]); torch._foreach_mul_([*{x}.chunk(2, {d})], {j})
"""
_EXTREMES = """
    {x}.relu(); {x}.abs(); torch.maximum({x}, {y}); {x}.clamp(-2, {k}); {x}.amax({dims}, {keep})
    {x}.amin({dims}, {keep}); {x}.max(); {x} - {x}.amax({d}, True); [{x}.amax({d}), {x}.amin({e})]
    {x}.scatter_reduce({d}, spread(ids, {x}, {d}), like({y}, {x}), 'amax', include_self={keep})
    F.max_pool2d({x}, 2); F.max_pool2d({x}, 3, 2, 1)
"""
_DECISIONS = """
    {x} > {y}; {x} == {y}; {x} <= {j}; torch.where({x} > 0, {y}, {z}); {x}.masked_fill({y} < 0, {k})
    {x}.argmax({d}, {keep}); {x}.argmin(); {x}.max({d}, {keep}); ({x} > 1).any({d}, {keep})
    ({x} != 2).all({dims}); {x}.long().to({integer}, copy=True); {x}.bool(); {x}.sign(); {x} % {k}
    {x}.detach() // {k}; {x} & {y}; {x} ^ {y}; ~{x}; {x}.long() >> 1; {x}.sort(dim={d}, stable=True)
    {x}.detach().topk({k}, {d}).values; {x}.cummax({d}); {x}.argsort(stable=True, descending=True)
    torch.bucketize({x}.contiguous(), ids.sort().values - 4)
"""
_FUNCTIONS = """
    {x}.tanh(); {x}.sigmoid(); {x}.tanh().exp(); F.gelu({x}); F.silu({x}); {x} * 0.3; {x} / {k}
    {x} / ({y} * {y} + 1); ({x} * {x} + 1).log(); ({x} * {x} + 1).rsqrt(); {x}.clone().atan_()
    torch._foreach_sigmoid([{x}, {x}[{at}1:]]); torch._foreach_lerp([{x}], [like({y}, {x})], 0.25)
"""
_STATISTICS = """
    {x}.softmax({d}); {x}.softmax(-1); {x}.log_softmax({d}); {x}.logsumexp({dims}, {keep})
    {x}.softmax({d}).softmax({e}); {x}.exp() / {x}.exp().sum({d}, True); {x}.mean({dims}, {keep})
    {x} - {x}.mean({d}, True); torch.var_mean({x}, {dims}, correction=0, keepdim={keep})
    [{x} - {y} * ({x} * {y}).mean(-1, True), ({x} * {y}).sum(0)]
    {x} * ({x} * {x}).mean({d}, True).add(1).rsqrt(); F.layer_norm({x}, {x}.shape[{d}:], eps=0.5)
    F.layer_norm({x}, {x}.shape[1:], like({y}, {x})[0], like({z}, {x})[-1], 0.5)
    F.rms_norm({x}, {x}.shape[1:], like({y}, {x})[0], 0.5); F.group_norm({x}, 1, eps=0.5)
    F.batch_norm({x}, None, None, training=True, eps=0.5); F.avg_pool2d({x}, 2)
    F.scaled_dot_product_attention({x}[None].tanh(), {s}[None].tanh(), {x}[None], is_causal={keep})
    F.cross_entropy({x}, spread(ids, {x}, 1)[:, 0])
    torch.cat([{x}.softmax({d}), {x} - {x}.mean({d}, True)], {e})
    torch._foreach_norm([{x}.sigmoid() + 1, {x}[{at}::2].tanh() + 2])
"""

FAMILIES = (
    Family(18, Kind.EXACT, _VIEWS),
    Family(9, Kind.EXACT, _MOVES),
    Family(16, Kind.EXACT, _ARITHMETIC),
    Family(4, Kind.EXACT, _LISTS),
    Family(9, Kind.EXACT, _SUMS),
    Family(3, Kind.EXACT, _PRODUCTS),
    Family(5, Kind.EXACT, _CROSSINGS),
    Family(8, Kind.EXACT, _SCATTERS),
    Family(11, Kind.EXACT, _MUTATIONS, mutates=True),
    Family(6, Kind.KINKED, _EXTREMES),
    Family(7, Kind.SHARP, _DECISIONS),
    Family(4, Kind.SMOOTH, _FUNCTIONS),
    Family(8, Kind.SMOOTH, _STATISTICS),
)
