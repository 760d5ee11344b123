"""What `batch_invariant` costs: the time of a call with it, and without."""

import argparse
import statistics

import torch
import torch.nn.functional as F

from benchmarks.timing import rounds_us


def linear(rows):
    return lambda randn, width: (F.linear, randn(rows, width), randn(width, width))


def layer_norm(randn, width):
    return lambda x: F.layer_norm(x, [width]), randn(2 * width, width)


def log_softmax(randn, width):
    return lambda x: x.float().log_softmax(1), randn(width // 4, 32 * width)


def attention(batch, queries, keys):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=queries > 1)

    lengths = (queries, keys, keys)
    return lambda randn, width: (attend, *(randn(batch, width // 128, n, 128) for n in lengths))


def llama(batch, tokens):
    """Two layers, without the embedding and the head."""

    def make(randn, width):
        from transformers import LlamaConfig, LlamaModel

        x, heads = randn(batch, tokens, width), width // 128
        shape = {"hidden_size": width, "intermediate_size": width * 7 // 2, "vocab_size": 8}
        groups = {"num_attention_heads": heads, "num_key_value_heads": heads // 4}
        with x.device:
            model = LlamaModel(LlamaConfig(**shape, **groups, num_hidden_layers=2)).to(x.dtype)
        return lambda x: model(inputs_embeds=x, use_cache=False).last_hidden_state, x

    return make


CASES = {
    "Linear layer, 1 row": linear(1),
    "Linear layer, 64 rows": linear(64),
    "Linear layer, 4,096 rows": linear(4096),
    "Layer norm": layer_norm,
    "Log-softmax over a vocabulary": log_softmax,
    "Causal attention, 2,048 tokens": attention(2, 2048, 2048),
    "Attention, 1 query and 4,096 keys": attention(1, 1, 4096),
    "Llama, 1 token": llama(1, 1),
    "Llama, 64 sequences of 1 token": llama(64, 1),
    "Llama, 2 sequences of 1,024 tokens": llama(2, 1024),
}


def calls(name, device):
    """The default call and the invariant one, both compiled."""
    width, dtype = (4096, torch.bfloat16) if device == "cuda" else (1024, torch.float32)
    fn, *args = CASES[name](lambda *shape: torch.randn(shape, dtype=dtype, device=device), width)

    def call(option):
        settings = {"dynamic": False, "options": {"batch_invariant": option}}
        compiled = torch.compile(fn, backend="braze", **settings)
        compiled(*args)
        return lambda: compiled(*args)

    return call(False), call(True)


def row(name, pair, device, seconds):
    default, invariant = (statistics.median(rounds_us(call, device, seconds)) for call in pair)
    return f"| {name} | {default:,.0f} | {invariant:,.0f} | {invariant / default:.2f} |"


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser("python -m benchmarks.invariance", description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each timing")
    args = parser.parse_args()
    print("| Case | Default, µs | Invariant, µs | Ratio |\n| --- | --- | --- | --- |")
    for name in CASES:
        torch.compiler.reset()
        print(row(name, calls(name, args.device), args.device, args.seconds), flush=True)


if __name__ == "__main__":
    main()
