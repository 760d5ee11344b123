"""Quantised models on a CPU: decoding beside llama.cpp, and int8 networks beside float32.

All take turns at being timed, and each one's fastest call counts. llama.cpp is left out unless
`llama-bench` is on the PATH. The command prints each target, and fails on a wrong result.
"""

import argparse
import functools
import shutil
import sys
import tempfile
import timeit
from pathlib import Path

import torch

from benchmarks import llama_cpp
from benchmarks.accuracy import mismatches
from benchmarks.calls import ENGINES
from benchmarks.field import causal_lm, decoding
from benchmarks.quantised import Int4Linear, Int8Linear, swap_linears
from benchmarks.targets import QUANTISED_TARGETS

CACHED = 1024  # tokens before the one that is decoded
CALLS = 30  # of a turn
# Four layers of a 1B Llama: 309 million weights, which no cache holds even in 4 bits.
LLAMA = {
    "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 4,
    "num_attention_heads": 32, "num_key_value_heads": 8,
}  # fmt: skip


def timed(fn, args):
    return lambda: [s * 1e6 for s in timeit.repeat(lambda: fn(*args), repeat=CALLS, number=1)]


def decoders(folder, wrong):
    """By name, a function that times some calls. `wrong` receives what differs from eager."""
    for name, layer, kind in (("int8", Int8Linear, "Q8_0"), ("int4", Int4Linear, "Q4_0")):
        module = swap_linears(causal_lm("cpu", "llama", **LLAMA), layer)
        work = decoding("cpu", module, 1, CACHED)
        compiled = ENGINES["braze"](work.fn)
        got, eager = ({name: fn(*work.args)} for fn in (compiled, work.fn))
        floats = [x for x in work.params if x.is_floating_point()]
        _cast(floats, torch.float64)
        wrong += mismatches(got, eager, {name: work.fn(*work.args)}, torch.float32)
        _cast(floats, torch.float32)
        yield f"decode {name}", timed(compiled, work.args)
        if shutil.which(llama_cpp.PROGRAM):
            llama_cpp.write_model(path := folder / f"{kind}.gguf", module.config, kind)
            settings = path, CACHED, torch.get_num_threads(), CALLS
            yield f"llama.cpp {kind}", functools.partial(llama_cpp.tokens_us, *settings)


def _cast(tensors, dtype):
    for tensor in tensors:
        tensor.data = tensor.data.to(dtype)


def encoders(wrong):
    """A last bit can move an activation to the next integer, so eager's error is that of int8."""
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_
    from transformers import BertConfig, BertModel

    module, args = BertModel(BertConfig()).eval(), (torch.randint(30000, (1, 128)),)
    plain = ENGINES["braze-freeze"](lambda ids: module(ids).last_hidden_state)
    exact = {"bert int8": plain(*args).double()}
    yield "bert float32", timed(plain, args)

    quantised = BertModel(module.config).eval()
    quantised.load_state_dict(module.state_dict())
    quantize_(quantised, Int8DynamicActivationInt8WeightConfig())

    def encode(ids):
        return quantised(ids).last_hidden_state

    compiled = ENGINES["braze-freeze"](encode)
    got, eager = ({"bert int8": fn(*args)} for fn in (compiled, encode))
    wrong += mismatches(got, eager, exact, torch.float32)
    yield "bert int8", timed(compiled, args)
    yield "bert int8, Inductor", timed(ENGINES["inductor-freezing"](encode), args)


def by_pt2e(module, args):
    """With static int8 activations and int8 weights for each channel, calibrated on `args`."""
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    settings = x86.get_default_x86_inductor_quantization_config()
    exported = torch.export.export(module, args, strict=True).module()
    observed = prepare_pt2e(exported, x86.X86InductorQuantizer().set_global(settings))
    observed(*args)
    return convert_pt2e(observed)


def classifiers(wrong):
    """Judged as the encoder is."""
    from torchvision.models import resnet50

    module, args = resnet50().eval(), (torch.randn(1, 3, 224, 224),)
    plain = ENGINES["braze-freeze"](module)
    exact = {"resnet50 PT2E": plain(*args).double()}
    yield "resnet50 float32", timed(plain, args)

    quantised = by_pt2e(module, args)
    compiled = ENGINES["braze-freeze"](quantised)
    got, eager = ({"resnet50 PT2E": fn(*args)} for fn in (compiled, quantised))
    wrong += mismatches(got, eager, exact, torch.float32)
    yield "resnet50 PT2E", timed(compiled, args)
    yield "resnet50 PT2E, Inductor", timed(ENGINES["inductor-freezing"](quantised), args)


def verdicts(times):
    """A line for each target whose two figures were measured."""
    if times.get("llama.cpp Q4_0", 0) > times.get("llama.cpp Q8_0", 0):
        yield "llama.cpp is slower in 4 bits than in 8, as if built without SIMD. It is not judged."
        times = {name: us for name, us in times.items() if not name.startswith("llama.cpp")}
    for ours, peer, gain in QUANTISED_TARGETS:
        if ours in times and peer in times:
            ratio = times[peer] / times[ours]
            word = "met   " if ratio >= gain else "missed"
            yield f"{word}  {ours} is {ratio:.2f} times as fast as {peer} (target {gain})"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.eight_bits", description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=5)
    settings, wrong = parser.parse_args(), []
    torch.set_num_threads(settings.threads)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        timers = dict([*decoders(Path(folder), wrong), *encoders(wrong), *classifiers(wrong)])
        turns = [{name: min(run()) for name, run in timers.items()} for _ in range(settings.turns)]
    times = {name: min(turn[name] for turn in turns) for name in timers}
    print(*(f"{us / 1e3:8.2f} ms  {name}" for name, us in times.items()), sep="\n")
    print(*verdicts(times), *(f"wrong   {each}" for each in wrong), sep="\n")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
