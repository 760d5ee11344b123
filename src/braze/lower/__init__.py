"""ATen to stages: one file of rules per family of ops."""

from __future__ import annotations

from braze.lower.builder import Builder
from braze.lower.families import Families
from braze.lower.graph import Lowering
from braze.options import Options
from braze.targets.protocol import Targets

ALWAYS = ""

# A family is imported when a graph has an op whose name holds its pattern.
RULES = Families(
    "RULES",
    {
        "activations": ALWAYS,
        "antialiasing": "upsample",
        "attention.blocked": "attention",
        "attention.blocked_gradients": "attention_for_cpu_backward",
        "bags": "embedding_bag",
        "convolution": "convolution",
        "convolution_gradients": "convolution_backward",
        "distances": "cdist",
        "factories": ALWAYS,
        "foreach": "foreach",
        "indexing": "embedding|gather|index",
        "losses": "loss|cross_entropy",
        "movement": ALWAYS,
        "norms": "norm|softmax",
        "padding": "pad",
        "pointwise": ALWAYS,
        "pooling": "pool",
        "quantising": "quantize",
        "random": "bernoulli|dropout|exponential|normal|rand|seed|uniform",
        "reductions": ALWAYS,
        "sampling": "multinomial",
        "scatter": "embedding_dense|index_(add|copy|fill|put)|scatter",
        "sorting": "bucketize|histc|sort|topk",
    },
)
FORMS = Families(
    "FORMS",
    {
        "associative": "associative_scan",
        "attention.flex": "flex_attention",
        "attention.jagged": "_flash_attention_(for|back)ward",
        "attention.sdpa": "scaled_dot_product|dropping",
        "attention.written": "^attention",
        "byte_products": "mm",  # which comes first, and hands other products on to `products`
        "chunks": "add_product|after",
        "control": "cond|invoke|map|scan|switch|while",
        "experts": "grouped_mm",
        "mutation": ALWAYS,
        "numbers": "scalar_dense",
        "products": "mm|out_dtype",
        "views": ALWAYS,
    },
)


def new_lowering(options: Options, targets: Targets, *, inference: bool) -> Lowering:
    """For one graph, in time linear in its nodes."""
    return Lowering(RULES, FORMS, Builder(options, targets, inference=inference))
