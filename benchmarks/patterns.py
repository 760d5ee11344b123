"""The memory-bound patterns that `cliffs.py` draws: what real models do between their products.

A kind takes a `Draw`, and gives a function with its arguments. The first argument has the drawn
number of bytes.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

DTYPES = (torch.bfloat16, torch.bfloat16, torch.float16, torch.float32)
WIDTHS = (96, 192, 256, 384, 512, 768, 1024, 1152, 1280, 1536, 2048, 2560, 3072, 4096, 5120, 8192)
LENGTHS = (49, 77, 128, 197, 256, 512, 577, 1024, 1500, 2048)
HEAD_WIDTHS = (32, 64, 64, 80, 96, 128, 128, 256)
CHANNELS = (16, 24, 32, 40, 64, 96, 128, 144, 240, 256, 320, 512, 672, 1280)
SIDES = (7, 14, 16, 28, 32, 56, 64, 112, 128)
VOCABULARIES = (1000, 8192, 21843, 30522, 32000, 50257, 128256, 151936)
ARBITRARY = 0.2  # the share of sizes that are any number within their table's range
DROPPED = 0.1


@dataclass(frozen=True)
class Kind:
    make: Callable
    has_gradients: bool
    sweeps: int  # 2 if a statistic of the whole batch is needed before anything can be written
    saves: float  # at most so many tensors of the first operand's size are needed for gradients


KINDS = {}


def kind(*, gradients=True, sweeps=1, saves=math.inf):
    def add(make):
        KINDS[make.__name__] = Kind(make, gradients, sweeps, saves)
        return make

    return add


class Draw(random.Random):
    """Sizes, strides and tensors. They depend on the seed alone."""

    def __init__(self, seed, least_bytes, device):
        super().__init__(seed)
        self.device, self.dtype = device, self.choice(DTYPES)
        self.elements = int(least_bytes * 2 ** self.random()) // self.dtype.itemsize

    def size(self, usual, multiple=1):
        is_arbitrary = self.random() < ARBITRARY
        size = min(usual) * (max(usual) / min(usual)) ** self.random()
        return math.ceil((size if is_arbitrary else self.choice(usual)) / multiple) * multiple

    def batch(self, *rest):
        """The shape with as large a batch as gives the drawn number of elements."""
        return math.ceil(self.elements / math.prod(rest)), *rest

    def tensor(self, *shape, dtype=None):
        return torch.randn(shape, device=self.device, dtype=dtype or self.dtype)

    def like(self, x):
        return torch.randn_like(x)

    def integers(self, end, *shape):
        return torch.randint(end, shape, device=self.device)

    def tokens(self, multiple=1):
        """Batch, time and width. Some are a slice of a wider projection, or have time outermost."""
        batch, time, width = self.batch(self.size(LENGTHS), self.size(WIDTHS, multiple))
        (layout,) = self.choices(("dense", "slice", "time first"), (6, 1, 1))
        if layout == "slice":
            return self.tensor(batch, time, 2 * width)[..., width:]
        if layout == "time first":
            return self.tensor(time, batch, width).transpose(0, 1)
        return self.tensor(batch, time, width)

    def heads(self):
        """Batch, head, time and width, with heads inside time as a projection leaves them."""
        shape = self.batch(self.size(LENGTHS), self.randint(4, 32), self.choice(HEAD_WIDTHS))
        return self.tensor(*shape).transpose(1, 2)

    def scores(self):
        time = self.size(LENGTHS)
        return self.tensor(*self.batch(self.randint(2, 16), time, time))

    def logits(self):
        return self.tensor(*self.batch(self.size(VOCABULARIES)))

    def images(self, channels=1, side=1):
        """Half have their channels last. The arguments are what those sizes are multiples of."""
        channels, side = self.size(CHANNELS, channels), self.size(SIDES, side)
        x = self.tensor(*self.batch(side, side, channels))
        return x.permute(0, 3, 1, 2) if self.random() < 0.5 else x.view(-1, channels, side, side)

    def points(self, width):
        return self.tensor(*self.batch(width))

    def affine(self, width):
        return self.tensor(width), self.tensor(width)


def dropout(x, kept):
    """The result and its mask. A reference is given the mask that the compiled function drew."""
    if kept is None:
        return torch.native_dropout(x, DROPPED, True)
    return x * kept / (1 - DROPPED), kept


def widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


# Along rows


@kind()
def layer_norm(draw):
    x = draw.tokens()
    return lambda x, w, b: F.layer_norm(x, w.shape, w, b), x, *draw.affine(x.shape[-1])


@kind(saves=1)
def residual_rms_norm(draw):
    def fn(x, branch, w):
        x = x + branch
        wide = widened(x)
        return x, w * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)

    x = draw.tokens()
    return fn, x, draw.like(x), draw.tensor(x.shape[-1])


@kind()
def dropout_residual_norm(draw):
    def fn(x, branch, w, b, kept=None):
        branch, kept = dropout(branch, kept)
        return F.layer_norm(x + branch, w.shape, w, b), kept

    x = draw.tokens()
    return fn, x, draw.like(x), *draw.affine(x.shape[-1])


@kind()
def modulated_norm(draw):
    def fn(x, scale, shift):
        return F.layer_norm(x, x.shape[-1:]) * (1 + scale[:, None]) + shift[:, None]

    x = draw.tokens()
    return fn, x, *(draw.tensor(len(x), x.shape[-1]) for _ in range(2))


@kind()
def head_norm(draw):
    x = draw.heads()
    return lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), x, draw.tensor(x.shape[-1])


@kind()
def cosine_similarity(draw):
    x = draw.tokens()
    return lambda x, y: (F.normalize(x, dim=-1) * F.normalize(y, dim=-1)).sum(-1), x, draw.like(x)


@kind()
def masked_softmax(draw):
    x = draw.scores()
    padding = draw.integers(8, len(x), 1, 1, x.shape[-1]) == 0
    return lambda x, padding: (x * 0.125).masked_fill(padding, -1e4).softmax(-1), x, padding


@kind()
def softmax_dropout(draw):
    return lambda x, kept=None: dropout(x.softmax(-1), kept), draw.scores()


@kind()
def cross_entropy(draw):
    x = draw.logits()
    return lambda x, y: F.cross_entropy(widened(x), y), x, draw.integers(x.shape[1], len(x))


@kind()
def entropy(draw):
    return lambda x: -(x.softmax(-1) * x.log_softmax(-1)).sum(-1), draw.logits()


@kind(gradients=False)
def greedy_choice(draw):
    return lambda x: x.argmax(-1), draw.logits()


@kind(gradients=False)
def quantised_rows(draw):
    def fn(x):
        scale = widened(x).abs().amax(-1, keepdim=True) / 127
        return (x / scale).round().to(torch.int8), scale

    return fn, draw.tokens()


@kind(gradients=False)
def running_sum(draw):
    return lambda x: widened(x).sigmoid().cumsum(-1).to(x.dtype), draw.tokens()


# Across rows


@kind()
def masked_mean(draw):
    x = draw.tokens()
    return lambda x, m: (x * m).sum(1) / (m.sum(1) + 1), x, draw.integers(4, *x.shape[:2], 1) > 0


@kind()
def squared_error(draw):
    x = draw.tokens()
    return lambda x, y: (widened(x) - y).square().sum(), x, draw.like(x)


@kind(gradients=False, sweeps=2)
def scaled_by_maximum(draw):
    return lambda x: (x * (448 / x.abs().amax())).clamp(-448, 448), draw.tokens()


# Pointwise, and movement


@kind()
def bias_gelu(draw):
    x, form = draw.tokens(), draw.choice(("none", "tanh"))
    return lambda x, b: F.gelu(x + b, approximate=form), x, draw.tensor(x.shape[-1])


@kind()
def gated_halves(draw):
    activation = draw.choice((F.silu, F.gelu, torch.sigmoid))

    def chunks(x):
        gate, up = x.chunk(2, -1)
        return activation(gate) * up

    def slices(x):
        half = x.shape[-1] // 2
        return activation(x[..., :half]) * x[..., half:]

    return draw.choice((chunks, slices)), draw.tokens(multiple=2)


@kind()
def scaled_residual(draw):
    x = draw.tokens()
    return lambda x, branch, w: x + branch * w, x, draw.like(x), draw.tensor(x.shape[-1])


@kind()
def rotary(draw):
    def halves(x, cos, sin):
        a, b = x.chunk(2, -1)
        return x * cos.detach() + torch.cat((-b, a), -1) * sin.detach()

    def pairs(x, cos, sin):
        turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
        return x * cos.detach() + turned * sin.detach()

    x = draw.heads()
    return draw.choice((halves, pairs)), x, *(draw.tensor(*x.shape[2:]) for _ in range(2))


@kind()
def split_heads(draw):
    def fn(x):
        return tuple(part.contiguous() for part in x.permute(2, 0, 3, 1, 4).unbind())

    shape = draw.batch(draw.size(LENGTHS), 3, draw.randint(4, 32), draw.choice(HEAD_WIDTHS))
    return fn, draw.tensor(*shape)


@kind()
def repeated_heads(draw):
    count = draw.choice((2, 4))
    return lambda x: x[:, :, None].expand(-1, -1, count, -1, -1).flatten(1, 2), draw.heads()


@kind()
def channels_first(draw):
    return lambda x: F.silu(x).transpose(1, 2).contiguous(), draw.tokens()


@kind()
def token_shift(draw):
    x = draw.tokens()
    return lambda x, w: torch.lerp(x, F.pad(x, (0, 0, 1, -1)), w), x, draw.tensor(x.shape[-1])


@kind(gradients=False)
def adam(draw):
    def fn(p, grad, mean, power):
        mean, power = mean.lerp(grad, 0.1), power * 0.99 + grad * grad * 0.01
        return p * 0.999 - 1e-3 * mean / (power.sqrt() + 1e-3), mean, power

    p = draw.points(draw.size(WIDTHS))
    return fn, p, draw.like(p), draw.like(p), draw.like(p).abs()


# Images


@kind(sweeps=2)
def batch_norm(draw):
    x = draw.images()
    return lambda x, *p: F.silu(F.batch_norm(x, None, None, *p, True)), x, *draw.affine(x.shape[1])


@kind(gradients=False)
def frozen_norm_residual(draw):
    def fn(x, skip, mean, spread, w, b):
        return (F.batch_norm(x, mean, spread.abs(), w, b) + skip).relu()

    x = draw.images()
    return fn, x, draw.like(x), *draw.affine(x.shape[1]), *draw.affine(x.shape[1])


@kind()
def group_norm(draw):
    groups = draw.choice((8, 32))
    x = draw.images(channels=groups)
    return lambda x, w, b: F.silu(F.group_norm(x, groups, w, b)), x, *draw.affine(x.shape[1])


@kind()
def channel_norm(draw):
    def fn(x, w, b):
        return F.layer_norm(x.permute(0, 2, 3, 1), w.shape, w, b).permute(0, 3, 1, 2)

    x = draw.images()
    return fn, x, *draw.affine(x.shape[1])


@kind()
def channel_gate(draw):
    x = draw.images()
    return lambda x, gate: x * gate.sigmoid(), x, draw.tensor(*x.shape[:2], 1, 1)


@kind()
def global_pool(draw):
    return lambda x: F.silu(x).mean((2, 3)), draw.images()


@kind(saves=0)
def pool(draw):
    pools = (lambda x: F.max_pool2d(x, 3, 2, 1), lambda x: F.avg_pool2d(x, 2))
    return draw.choice(pools), draw.images(side=2)


@kind()
def upsample(draw):
    return lambda x: F.interpolate(x, scale_factor=2.0), draw.images()


@kind()
def skip_connection(draw):
    x = draw.images()
    return lambda x, y: F.silu(torch.cat((x, y), 1)), x, draw.like(x)


@kind()
def shifted_windows(draw):
    def fn(x):
        x = x.roll((-3, -3), (1, 2)).unflatten(2, (-1, 7)).unflatten(1, (-1, 7))
        return x.transpose(2, 3).contiguous()

    side = draw.size(SIDES, 7)
    return fn, draw.tensor(*draw.batch(side, side, draw.size(CHANNELS, 8)))


# Short innermost axes


@kind(gradients=False)
def normalised_pixels(draw):
    def fn(x, mean, scale):
        return ((x - mean) * scale).permute(0, 3, 1, 2).contiguous()

    side = draw.size((224, 256, 299, 384, 512))
    return fn, draw.tensor(*draw.batch(side, side, 3)), *draw.affine(3)


@kind()
def unit_vectors(draw):
    x = draw.points(draw.choice((2, 3, 3, 4)))
    return lambda x: x * (x.square().sum(-1, keepdim=True) + 0.01).rsqrt(), x


@kind()
def distances(draw):
    x = draw.points(3)
    return lambda x, y: ((x - y).square().sum(-1) + 0.01).sqrt(), x, draw.like(x)


@kind()
def box_corners(draw):
    def fn(boxes):
        x, y, w, h = boxes.unbind(-1)
        return torch.stack((x - w / 2, y - h / 2, x + w / 2, y + h / 2), -1)

    return fn, draw.points(4)
