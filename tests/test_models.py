"""The benchmarks' five architectures, small and with random weights, against eager."""

import contextlib
import copy

import pytest
import timm
import torch
import torchvision
import transformers
from torch._dynamo.testing import CompileCounterWithBackend

from benchmarks.accuracy import mismatches
from braze.explain.report import Report

VOCABULARY = 211
WIDTHS = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 3}


def bert():
    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        num_hidden_layers=2,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
        **WIDTHS,
    )
    model = transformers.BertModel(config, add_pooling_layer=False)
    return model, lambda m, ids: m(ids, attention_mask=ids % 7 != 3).last_hidden_state


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY,
        n_embd=48,
        n_layer=2,
        n_head=3,
        use_cache=False,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
    )
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # left unset, it logs a warning, which breaks the graph
    return model, lambda m, ids: m(ids, labels=ids).loss


def llama():
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=2, num_key_value_heads=1, use_cache=False, **WIDTHS
    )
    return transformers.LlamaForCausalLM(config), lambda m, ids: m(ids).logits


def resnet():
    blocks = torchvision.models.resnet.Bottleneck
    model = torchvision.models.ResNet(blocks, [1, 1, 1, 1], num_classes=10, width_per_group=8)
    return model, lambda m, images: m(images)


def vit():
    model = timm.models.VisionTransformer(
        img_size=48, patch_size=16, num_classes=10, embed_dim=48, depth=2, num_heads=3
    )
    return model, lambda m, images: m(images)


def example(architecture, batch, length, device):
    if architecture in (resnet, vit):
        return torch.randn(batch, 3, 48, 48).to(device)
    return torch.randint(VOCABULARY, (batch, length)).to(device)


def build(architecture, train, device):
    """Norms start as ones and biases as zeros, which would hide their being dropped."""
    model, fn = architecture()
    for vector in (t for t in model.state_dict().values() if t.ndim == 1):
        vector.add_(torch.rand_like(vector) / 4)
    return model.to(device).train(train), fn


def observe(fn, model, x, context=contextlib.nullcontext):
    model.zero_grad()
    with torch.set_grad_enabled(model.training), context():
        output = fn(model, x)
    if model.training:
        upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        output.backward(upstream.bfloat16().to(output))
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    buffers = {name: b.double() for name, b in model.named_buffers()}
    return {"output": output.detach(), **gradients, **buffers}


def assert_as_good_as_eager(compiled, fn, model, x, dtype=torch.float32):
    """Errors are taken against float64. Any other `dtype` than float32 is reached by autocast."""

    def autocast():
        return torch.autocast(x.device.type, dtype, enabled=dtype is not torch.float32)

    exact = observe(fn, copy.deepcopy(model).double(), x.double() if x.is_floating_point() else x)
    eager = observe(fn, copy.deepcopy(model), x, autocast)
    got = observe(compiled, model, x, autocast)
    assert not list(mismatches(got, eager, exact, dtype))


def assert_no_fallbacks(graphs):
    report = Report.of(graphs)
    assert report.kernels
    assert not report.fallbacks, sorted({call.op for call in report.fallbacks})


@pytest.mark.parametrize("train", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize(
    "architecture",
    [gpt2, llama, resnet, *(pytest.param(x, marks=pytest.mark.slow_on_cpu) for x in (bert, vit))],
)
def test_a_model_matches_eager_with_no_fallbacks(native, architecture, train):
    model, fn = build(architecture, train, native.device)
    graphs = []
    x = example(architecture, 4, 19, native.device)
    assert_as_good_as_eager(native.compile(fn, graphs), fn, model, x)
    assert_no_fallbacks(graphs)


@pytest.mark.parametrize(("architecture", "train"), [(gpt2, True), (vit, True), (resnet, False)])
@pytest.mark.slow_on_cpu
def test_a_model_matches_eager_under_autocast(native, architecture, train):
    model, fn = build(architecture, train, native.device)
    graphs = []
    x = example(architecture, 4, 19, native.device)
    assert_as_good_as_eager(native.compile(fn, graphs), fn, model, x, torch.bfloat16)
    assert_no_fallbacks(graphs)


@pytest.mark.parametrize(
    ("architecture", "train"),
    [
        pytest.param(bert, False, marks=pytest.mark.slow),
        (gpt2, True),
        pytest.param(resnet, False, marks=pytest.mark.slow_on_cpu),
    ],
)
def test_varying_sizes_compile_no_more_graphs_than_dynamo_asks_for(native, architecture, train):
    model, fn = build(architecture, train, native.device)
    if architecture is gpt2:
        del model.transformer.h[1:]  # tracing a layer with symbolic sizes is slow
    sizes = [(2, 16), (4, 32), (3, 7), (17, 33), (2, 2), (16, 256)]
    inputs = [example(architecture, *size, native.device) for size in sizes]

    def frames_under(backend):
        torch._dynamo.reset()
        counter = CompileCounterWithBackend(backend)
        compiled = torch.compile(fn, backend=counter, fullgraph=True)
        for x in inputs:
            observe(compiled, model, x)
        return counter.frame_count

    graphs = []
    compiled = native.compile(fn, graphs)
    for x in inputs:
        assert_as_good_as_eager(compiled, fn, model, x)
    frames = sum(graph.phase.value != "backward" for graph in graphs)
    # Without AOTAutograd's guards the count is no higher, and is quicker to find.
    assert any(frames <= frames_under(backend) < len(sizes) for backend in ("eager", "aot_eager"))
    assert_no_fallbacks(graphs)
