"""Under `braze.enable`, the frameworks that call `torch.compile` themselves get eager's answers.

Each case follows its recipe in docs/frameworks.md, with a tiny model. It gives losses, tokens or
results, with or without compiling.
"""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import braze
from braze import warm

pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**SIZES, num_attention_heads=2, eos_token_id=None))


def perceptron():
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 1))


def batches():
    return torch.utils.data.DataLoader([(x, x[:1].sin()) for x in torch.randn(16, 64)], 4)


def trainer(compiles):
    from transformers import Trainer, TrainingArguments

    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (16, 8))]
    settings = {"per_device_train_batch_size": 4, "learning_rate": 0.01, "logging_steps": 1}
    arguments = TrainingArguments(
        "out", torch_compile=compiles, max_steps=4, use_cpu=True, save_strategy="no", **settings
    )
    trainer = Trainer(llama(), arguments, train_dataset=data)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def descend(model, optimizer, data, backward=torch.Tensor.backward):
    losses = []
    for x, y in data:
        losses.append(F.mse_loss(model(x), y))
        backward(losses[-1])
        optimizer.step()
        optimizer.zero_grad()
    return losses


def accelerate(compiles):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, dynamo_backend="inductor" if compiles else "no")
    model = perceptron()
    prepared = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), batches())
    return descend(*prepared, accelerator.backward)


def lightning(compiles):
    from lightning import LightningModule, Trainer

    class Regression(LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = perceptron()

        def training_step(self, batch):
            return F.mse_loss(self.layers(batch[0]), batch[1])

        def on_train_batch_end(self, outputs, *_):
            losses.append(outputs["loss"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    losses, model = [], Regression()
    trainer = Trainer(accelerator="cpu", max_epochs=1, barebones=True)
    trainer.fit(torch.compile(model) if compiles else model, batches())
    return losses


def generate(compiles):
    from transformers import CompileConfig

    config = CompileConfig()
    config._compile_all_devices = True  # by itself, it compiles only on an accelerator
    return llama().generate(
        torch.randint(64, (2, 5)),
        max_new_tokens=8,
        cache_implementation="static",
        compile_config=config if compiles else None,
    )


def generate_on_cpu(compiles):
    model = llama()
    if compiles:
        model.forward = torch.compile(model.forward)
    prompt = torch.randint(64, (2, 5))
    return model.generate(prompt, max_new_tokens=8, cache_implementation="static")


def diffusers(compiles):
    from diffusers import FluxTransformer2DModel

    model = FluxTransformer2DModel(
        in_channels=4,
        num_layers=2,
        num_single_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    )
    if compiles:
        model.compile_repeated_blocks(fullgraph=True)
    image, text, pooled = torch.randn(1, 16, 4), torch.randn(1, 8, 32), torch.randn(1, 32)
    with torch.no_grad():
        return model(image, text, pooled, torch.ones(1), torch.rand(16, 3), torch.rand(8, 3)).sample


def sentence_transformers(compiles):
    from sentence_transformers import SentenceTransformer
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "one", "two", "three"]
    BertTokenizer({word: k for k, word in enumerate(words)}).save_pretrained("bert")
    BertModel(BertConfig(**SIZES, num_attention_heads=2)).save_pretrained("bert")
    model = SentenceTransformer("./bert", device="cpu", local_files_only=True)
    if compiles:
        model.compile(dynamic=True)
    return [model.encode(texts) for texts in (["one two", "three"], ["two one two three"] * 3)]


def torchao(compiles):
    from torchao.optim import AdamW8bit

    model = perceptron()
    with contextlib.nullcontext() if compiles else torch.compiler.set_stance("force_eager"):
        return descend(model, AdamW8bit(model.parameters(), 0.01), batches())


@pytest.fixture
def calls(monkeypatch):
    """Gains an item whenever one of braze's Programs runs."""
    seen, load = [], warm.load

    def counting(*args):
        run = load(*args)
        return lambda inputs: seen.append(1) or run(inputs)

    monkeypatch.setattr(warm, "load", counting)
    return seen


TRAINING = [trainer, accelerate, lightning, torchao]
INFERENCE = [generate, generate_on_cpu, diffusers, sentence_transformers]


@pytest.mark.parametrize("case", [*TRAINING, *INFERENCE])
def test_a_framework_compiles_with_braze_and_gets_eagers_answers(case, calls, tmp_path):
    from accelerate.state import AcceleratorState

    def answers(compiles):
        torch.manual_seed(0)
        with contextlib.chdir(tmp_path), mock.patch.dict(os.environ):  # which Trainer writes to
            try:
                return case(compiles)
            finally:
                AcceleratorState._reset_state(reset_partial_state=True)

    want = answers(compiles=False)
    with braze.enable():
        got = answers(compiles=True)
    assert len(calls) > 1 and len(want)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
