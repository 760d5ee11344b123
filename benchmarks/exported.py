"""The models that are packaged. Each factory takes "cpu" or "cuda"; `tiny` ones are for tests."""

import contextlib
from dataclasses import dataclass
from unittest import mock

import torch
from torch.export import Dim

from benchmarks.models import llama_config
from benchmarks.workloads import dtype_on, gpu, rand


@dataclass
class Exportable:
    """`calls` are keyword arguments. The first is the example, and the last is the one timed."""

    module: torch.nn.Module
    calls: list
    dynamic: dict | None = None

    def export(self):
        with torch.no_grad():
            return torch.export.export(self.module, (), self.calls[0], dynamic_shapes=self.dynamic)


def _built(device, make):
    torch.manual_seed(0)
    with torch.device(device):
        return make().to(dtype_on(device)).eval()


def resnet(device, tiny=False):
    from torchvision.models.resnet import Bottleneck, ResNet

    blocks, side = ([1, 1, 1, 1], 32) if tiny else ([3, 4, 6, 3], 224)
    module = _built(device, lambda: ResNet(Bottleneck, blocks, width_per_group=8 if tiny else 64))
    return Exportable(module, [{"x": rand(device, 64 if gpu(device) else 1, 3, side, side)}])


class _HiddenStates(torch.nn.Module):
    """Returns a plain tensor, so that loading does not need transformers."""

    def __init__(self, bert):
        super().__init__()
        self.bert = bert

    def forward(self, ids, mask):
        return self.bert(ids, mask).last_hidden_state


def bert(device, tiny=False):
    """Exported for two rows of 16 tokens, with a dynamic batch and length."""
    from transformers import BertConfig, BertModel

    small = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = BertConfig(**small, num_hidden_layers=1) if tiny else BertConfig()
    module = _built(device, lambda: _HiddenStates(BertModel(config)))

    def call(batch, length):
        mask = torch.arange(length) <= torch.randint(length // 2, length, (batch, 1))
        ids = torch.randint(30000, (batch, length))
        return {"ids": ids.to(device), "mask": mask.long().to(device)}

    dims = {0: Dim.DYNAMIC(min=1, max=64), 1: Dim.DYNAMIC(min=1, max=512)}
    calls = [call(2, 16), call(5, 37), call(1, 1), call(1, 128)]
    return Exportable(module, calls, {"ids": dims, "mask": dims})


class _Decoder(torch.nn.Module):
    """Export replaces a module's buffers, and must find the cache among those, not beside them."""

    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, input_ids, cache_position):
        if not torch.compiler.is_exporting():
            return self.step(input_ids=input_ids, cache_position=cache_position)
        with contextlib.ExitStack() as patches:
            for name, buffer in self.step.named_buffers(recurse=False):
                kind, _, number = name.rpartition("_")
                field = {"key_cache": "keys", "value_cache": "values"}.get(kind, kind)
                layer = self.step.static_cache.layers[int(number)]
                patches.enter_context(mock.patch.object(layer, field, buffer))
            return self.step(input_ids=input_ids, cache_position=cache_position)


def llama(device, tiny=False):
    """Decoding with a cache of 256 positions, which the model holds: 1.1B, or on a CPU 135M."""
    from transformers import LlamaForCausalLM
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    small = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    small |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = llama_config(device, **small) if tiny else llama_config(device)
    model = _built(device, lambda: LlamaForCausalLM(config))
    model.generation_config.cache_implementation = "static"
    module = _Decoder(TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=256))
    calls = [
        {
            "input_ids": torch.randint(32000, (1, 1), device=device),
            "cache_position": torch.tensor([position], device=device),
        }
        for position in range(4)
    ]
    return Exportable(module, calls)


MODELS = {factory.__name__: factory for factory in (resnet, bert, llama)}
