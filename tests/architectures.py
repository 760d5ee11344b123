"""Architectures from transformers, timm and torchvision, tiny and with nothing random left on.

Each entry builds a model and the keyword arguments of one call.
"""

import timm
import torch
import transformers
from torchvision import models

VOCABULARY = 101
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 0,
}
DECODER = {**TEXT, "num_key_value_heads": 1, "head_dim": 16, "use_cache": False}
HALVES = {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 48}.items()
}
SEQ2SEQ = {**HALVES, "vocab_size": VOCABULARY, "d_model": 32, "pad_token_id": 0, "use_cache": False}


def tokens(length=13):
    return torch.randint(3, VOCABULARY, (3, length))


def text():
    mask = torch.arange(13) < torch.tensor([[13], [9], [11]])
    return {"input_ids": tokens(), "attention_mask": mask.long()}


def translation():
    return {**text(), "decoder_input_ids": tokens(7)}


def speech():
    return {"input_features": torch.randn(3, 8, 20), "decoder_input_ids": tokens(7)}


def pixels():
    return {"pixel_values": images(32)}


def images(size):
    return torch.randn(4, 3, size, size)


def transformer(name, inputs, **settings):
    def build():
        kind = getattr(transformers, name)
        config = kind.config_class(**settings)
        for field, value in config.to_dict().items():
            if "drop" in field and isinstance(value, float):
                setattr(config, field, 0.0)
        return kind(config), inputs()

    return build


def classifier(size, kind, *args, **settings):
    return lambda: (kind(*args, num_classes=10, **settings), {"x": images(size)})


def mobile_block(*sizes):
    return models.mobilenetv3.InvertedResidualConfig(*sizes, dilation=1, width_mult=1)


ARCHITECTURES = {
    "albert": transformer("AlbertForMaskedLM", text, **TEXT, embedding_size=16),
    "bart": transformer("BartForConditionalGeneration", translation, **SEQ2SEQ),
    "bloom": transformer("BloomForCausalLM", text, **TEXT, use_cache=False),
    "deberta": transformer("DebertaV2Model", text, **TEXT, relative_attention=True,
                           position_buckets=8, pos_att_type=["p2c", "c2p"]),
    "gemma2": transformer("Gemma2ForCausalLM", text, **DECODER, sliding_window=5),
    "gpt_neox": transformer("GPTNeoXForCausalLM", text, **TEXT, use_cache=False),
    "mamba": transformer("MambaForCausalLM", lambda: {"input_ids": tokens(5)}, hidden_size=16,
                         vocab_size=VOCABULARY, state_size=4, num_hidden_layers=1, use_cache=False),
    "mixtral": transformer("MixtralForCausalLM", text, **DECODER, num_local_experts=4,
                           experts_implementation="batched_mm"),  # the default lacks float64
    "qwen3": transformer("Qwen3ForCausalLM", text, **DECODER),
    "roberta": transformer("RobertaForMaskedLM", text, **TEXT),
    "segformer": transformer("SegformerForSemanticSegmentation", pixels,
                             num_encoder_blocks=2, depths=[1, 1], hidden_sizes=[8, 16],
                             sr_ratios=[2, 1], decoder_hidden_size=16),
    "t5": transformer("T5ForConditionalGeneration", translation, vocab_size=VOCABULARY, d_model=32,
                      d_kv=16, d_ff=48, num_layers=1, num_heads=2, use_cache=False),
    "whisper": transformer("WhisperForConditionalGeneration", speech, **SEQ2SEQ, num_mel_bins=8,
                           max_source_positions=10),
    "beit": classifier(48, timm.create_model, "beit_base_patch16_224", img_size=48, embed_dim=32,
                       depth=2, num_heads=2),
    "convnext": classifier(32, timm.create_model, "convnextv2_atto", depths=(1, 1, 1, 1),
                           dims=(8, 16, 24, 32)),
    "efficientnet": classifier(48, timm.create_model, "test_efficientnet"),
    "mixer": classifier(48, timm.models.MlpMixer, img_size=48, num_blocks=2, embed_dim=32),
    "nfnet": classifier(32, timm.create_model, "test_nfnet"),
    "poolformer": classifier(32, timm.models.MetaFormer, depths=(1, 1), dims=(8, 16)),
    "swin": classifier(32, timm.models.SwinTransformer, img_size=32, window_size=4, embed_dim=16,
                       depths=(2, 1), num_heads=(2, 2), drop_path_rate=0),
    "densenet": classifier(32, models.DenseNet, 4, (3, 2), 8),
    "mobilenet": classifier(32, models.MobileNetV3, [mobile_block(16, 3, 16, 16, True, "RE", 1),
                            mobile_block(16, 5, 32, 8, True, "HS", 2)], 16, dropout=0),
    "shufflenet": classifier(64, models.ShuffleNetV2, [2, 1, 1], [8, 16, 24, 32, 40]),
    "squeezenet": classifier(40, models.SqueezeNet, "1_1", dropout=0),
}  # fmt: skip
