"""A vector's product takes quantised weights a word at a time."""

import offline
import packings
import pytest
import torch
import torch.nn.functional as F
from harness import randn
from multiplying import forced, whole
from packings import Quantised

from braze import hardware
from braze.matmul import Template

BF16 = torch.bfloat16
EXACT = {"rtol": 0, "atol": 0}
LOOPING = Template(1, 8, 512, warps=1, stages=1)
TILED = Template(16, 16, 256, splits=2)
IN_WORDS = (
    packings.int8_rows, packings.int8_groups, packings.neighbouring_nibbles,
    packings.signed_nibbles, packings.nibbles_in_words, packings.two_bits, packings.codebook,
)  # fmt: skip


def in_words(engine, fn, *args, template=LOOPING, **tolerance):
    """For each of the kernels, which have given eager's result."""
    graphs = []
    with torch.no_grad():
        compiled = engine.compile(fn, graphs, options=forced(template))
        engine.agree(compiled, fn, args, **(tolerance or EXACT))
    return [bool(x.code.schedule.aliases) for x in graphs[0].listings.values()]


def layer(engine, packing, n, k, dtype):
    with torch.device(engine.device):
        return Quantised(packing, n, k, 64, dtype)


@pytest.mark.parametrize(
    "packing",
    [
        pytest.param(x, marks=[] if x in IN_WORDS else pytest.mark.slow_on_cpu)
        for x in packings.FUSED
    ],
    ids=lambda packing: packing.__name__,
)
@pytest.mark.parametrize(("rows", "template"), [(1, LOOPING), (5, TILED)], ids=["vector", "tiled"])
def test_any_packing(gpu, packing, rows, template):
    linear = layer(gpu, packing, 24, 1088, BF16)
    found = in_words(gpu, linear, whole(rows, 1088).sign(), template=template)
    assert any(found) == (packing in IN_WORDS[2 * (rows > 1) :])


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
def test_each_weight_is_rounded_as_eager_stores_it(gpu, dtype):
    linear = layer(gpu, packings.neighbouring_nibbles, 64, 64, dtype)
    scales = linear.tensors[1]
    scales.copy_(randn(*scales.shape))
    scales[:4, 0, 0] = torch.tensor([torch.inf, torch.nan, -0.0, torch.finfo(dtype).max])
    for term in (0, 5, 30, 63):  # one term gives that weight, and no order of a sum matters
        assert all(in_words(gpu, linear, torch.eye(64, dtype=dtype)[term : term + 1]))
        torch._dynamo.reset()


def test_a_weight_takes_few_instructions_and_stays_in_its_thread():
    linear = Quantised(packings.neighbouring_nibbles, 4096, 4096, 64, BF16)
    with torch.no_grad():
        (ptx,) = offline.build(hardware.H100, "ptx", linear, whole(1, 4096))
    assert ptx.count(b"mul.rn.bf16x2") == ptx.count(b"lop3.b32") == 4 * 4096 // 128
    assert ptx.count(b"shr.") < 64 and b"cvt.rn.f32" not in ptx and ptx.count(b"bar.sync") < 8


def test_weights_that_start_within_a_word(gpu):
    def fn(x, q):
        return F.linear(x, q.to(x.dtype))

    q = packings.drawn(torch.int8, 5 * 256 + 3)
    calls = [(whole(1, 256), q[start:][: 5 * 256].view(5, 256)) for start in (0, 3)]
    gpu.matches_eager(fn, *calls[0], then=calls[1:], options=forced(LOOPING), **EXACT)
    assert not any(in_words(gpu, fn, whole(1, 250), q[:1250].view(5, 250)))


def test_bytes_may_need_64_bit_offsets_though_their_words_do_not(gpu):
    def fn(x, q):
        return F.linear(x, q.to(x.dtype))

    q = torch.empty_strided((3, 256), (2**30, 1), dtype=torch.int8, device=gpu.device)
    q.copy_(whole(3, 256))
    compiled, x = gpu.compile(fn, options=forced(LOOPING)), whole(1, 257).to(gpu.device)
    for vector in (x[:, :-1], x[:, 1:]):
        assert torch.equal(compiled(vector, q), fn(vector, q))


def test_a_gated_block_is_one_kernel_after_its_norm(gpu):
    gate, up = (layer(gpu, packings.neighbouring_nibbles, 16, 256, BF16) for _ in range(2))

    def fn(x):
        x = (x.float() * x.float().square().mean(-1, keepdim=True).rsqrt()).to(x.dtype)
        return gate(x).relu() * up(x)

    assert in_words(gpu, fn, whole(1, 256).sign() * 2 + 1, rtol=0.02, atol=0.5) == [False, True]
