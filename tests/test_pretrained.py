"""Pretrained models from the hub give eager's results on the CPU."""

import copy

import pytest
import timm
import torch
import transformers
from torch.utils._pytree import tree_map

from benchmarks.accuracy import mismatches
from braze.explain.report import Report

pytestmark = pytest.mark.network

SENTENCES = ["A compiler turns a graph of tensor operations into a few fast loops.", "It works."]


@pytest.fixture(params=[2, pytest.param(None, marks=pytest.mark.slow)], ids=["shallow", "whole"])
def load(request):
    """Loads a model, or only the first layers of each of its stacks."""

    def load(kind, name):
        config = transformers.AutoConfig.from_pretrained(name)
        for depth in ("num_hidden_layers", "num_decoder_layers") if request.param else ():
            if hasattr(config, depth):
                setattr(config, depth, request.param)
        return kind.from_pretrained(name, config=config, dtype=torch.float32).eval()

    return load


def tokens(name, sentences=SENTENCES):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(sentences, padding=True, return_tensors="pt"))


def bert(load):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return load(transformers.BertModel, name), tokens(name)


def gpt2(load):
    name = "distilbert/distilgpt2"
    return load(transformers.GPT2LMHeadModel, name), tokens(name) | {"use_cache": False}


def t5(load):
    name = "google-t5/t5-small"
    answer = tokens(name, ["Ein Compiler macht Schleifen.", "Es geht."])["input_ids"]
    inputs = tokens(name) | {"decoder_input_ids": answer, "use_cache": False}
    return load(transformers.T5ForConditionalGeneration, name), inputs


def vit(load):
    model = load(transformers.ViTForImageClassification, "google/vit-base-patch16-224")
    return model, {"pixel_values": torch.randn(1, 3, 224, 224)}


def resnet(load):
    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    return model, {"x": torch.randn(2, 3, 224, 224)}


def first_output(model, inputs):
    output = model(**inputs)
    return {"output": output if isinstance(output, torch.Tensor) else output[0]}


def widen(x):
    return x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x


@pytest.mark.parametrize(
    "pretrained",
    [bert, gpt2, vit, *(pytest.param(x, marks=pytest.mark.slow) for x in (t5, resnet))],
)
@torch.no_grad()
def test_a_pretrained_model_is_as_accurate_as_in_eager(cpu, load, pretrained):
    model, inputs = pretrained(load)
    graphs = []
    got = first_output(cpu.compile(model, graphs), inputs)
    eager = first_output(model, inputs)
    exact = first_output(copy.deepcopy(model).double(), tree_map(widen, inputs))
    assert not list(mismatches(got, eager, exact, torch.float32))
    assert Report.of(graphs).kernels


def test_a_llama_generates_eagers_text_as_its_cache_grows(cpu, load):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = load(transformers.LlamaForCausalLM, name)
    prompt = tokens(name, ["The three largest cities in France are"])

    def generate(model):
        steps = {"min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False}
        done = model.generate(**prompt, **steps, output_logits=True, return_dict_in_generate=True)
        return done.sequences.tolist(), {"logits": torch.stack(done.logits)}

    text, eager = generate(model)
    _, exact = generate(copy.deepcopy(model).double())
    graphs = []
    model.forward = cpu.compile(model.forward, graphs)
    got_text, got = generate(model)

    assert got_text == text
    assert not list(mismatches(got, eager, exact, torch.float32))
    assert 1 <= len(graphs) <= 3  # the prompt, the first token, and a cache of any length
