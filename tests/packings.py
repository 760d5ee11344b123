"""Ways of storing quantised weights. Each gives tensors for `n` by `k` weights, and their formula.

The weights are small multiples of a half, so that products with small integers are exact.
"""

import torch

CODEBOOK = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def drawn(dtype, *shape):
    """Any bits."""
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max + 1, shape, dtype=dtype)


def scales(*shape):
    return torch.randint(-2, 3, shape) / 2


def int8_rows(n, k, group):
    return (drawn(torch.int8, n, k), scales(n, 1)), lambda q, scale: q * scale


def int8_groups(n, k, group):
    def weights(q, scale, zero):
        return ((q.to(scale.dtype) - zero.to(scale.dtype)) * scale).flatten(1)

    groups = n, k // group
    return (
        drawn(torch.uint8, *groups, group),
        scales(*groups, 1),
        drawn(torch.uint8, *groups, 1),
    ), weights


def int8_columns(n, k, group):
    return (drawn(torch.int8, k, n), scales(n)), lambda q, scale: (q * scale).t()


def _in_groups(n, k, group, each, unpack, dtype=torch.uint8):
    """`unpack` makes a group of integers from elements that hold `each` of them."""
    q, scale = drawn(dtype, n, k // group, group // each), scales(n, k // group, 1)
    return (q, scale), lambda q, scale: (unpack(q, scale.dtype) * scale).flatten(1)


def neighbouring_nibbles(n, k, group):
    def unpack(q, dtype):
        return torch.stack((q & 15, q >> 4), -1).flatten(2).to(dtype) - 8

    return _in_groups(n, k, group, 2, unpack)


def signed_nibbles(n, k, group):
    def unpack(q, dtype):
        return torch.stack((q >> 4, (q << 4) >> 4), -1).flatten(2)

    return _in_groups(n, k, group, 2, unpack, torch.int8)


def nibbles_by_halves(n, k, group):
    return _in_groups(
        n, k, group, 2, lambda q, dtype: torch.cat((q & 15, q >> 4), -1).to(dtype) - 8
    )


def _fields(q, bits, dim=-1):
    shifts = torch.arange(0, 8 * q.element_size(), bits, dtype=q.dtype, device=q.device)
    return (q.unsqueeze(dim) >> shifts.view(-1, *[1] * (-1 - dim))) & ((1 << bits) - 1)


def nibbles_in_words(n, k, group):
    return _in_groups(n, k, group, 8, lambda q, _: _fields(q, 4).flatten(2) - 8, torch.int32)


def two_bits(n, k, group):
    return _in_groups(n, k, group, 4, lambda q, dtype: _fields(q, 2).flatten(2).to(dtype) - 1)


def words_down_columns(n, k, group):
    def weights(q, scale):
        return ((_fields(q, 4, -2).view(-1, group, q.shape[1]) - 8) * scale).flatten(0, 1).t()

    return (drawn(torch.int32, k // 8, n), scales(k // group, 1, n)), weights


def codebook(n, k, group):
    def weights(q, scale, table):
        return (table[_fields(q, 4).flatten(2).long()] * scale).flatten(1)

    (q, scale), _ = neighbouring_nibbles(n, k, group)
    return (q, scale, CODEBOOK.to(q.device)), weights


def _floats(dtype, n, k):
    q = torch.randint(-8, 9, (n, k)).to(dtype)
    return (q, scales(n, 1)), lambda q, scale: q.to(scale.dtype) * scale


def e4m3(n, k, group):
    return _floats(torch.float8_e4m3fn, n, k)


def e5m2(n, k, group):
    return _floats(torch.float8_e5m2, n, k)


# A product takes in each.
FUSED = (
    int8_rows, int8_groups, int8_columns, neighbouring_nibbles, signed_nibbles, nibbles_by_halves,
    nibbles_in_words, two_bits, words_down_columns, codebook, e4m3, e5m2,
)  # fmt: skip


class Quantised(torch.nn.Module):
    """A linear layer. `k` is a multiple of `group`, and that of 8 if the weights are packed."""

    def __init__(self, packing, n, k, group, dtype=torch.float32):
        super().__init__()
        tensors, self.formula = packing(n, k, group)
        tensors = (x.to(dtype) if x.dtype is torch.float32 else x for x in tensors)
        self.tensors = torch.nn.ParameterList(torch.nn.Parameter(x, False) for x in tensors)

    def forward(self, x):
        return x @ self.formula(*self.tensors).t()
