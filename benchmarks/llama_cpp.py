"""llama.cpp's time for a token, from its own `llama-bench`, on random weights of a given shape."""

import json
import subprocess

import numpy as np

PROGRAM = "llama-bench"


def write_model(path, config, kind):
    """`config` is transformers' for a Llama, and `kind` a name such as "Q4_0"."""
    import gguf

    width, inner = config.hidden_size, config.intermediate_size
    keys = config.num_key_value_heads * config.head_dim
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    layer = {
        "attn_norm": (width,), "attn_q": (width, width), "attn_k": (keys, width),
        "attn_v": (keys, width), "attn_output": (width, width), "ffn_norm": (width,),
        "ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner),
    }  # fmt: skip
    layers = range(config.num_hidden_layers)
    shapes = {f"blk.{k}.{name}": shape for k in layers for name, shape in layer.items()}
    shapes |= dict.fromkeys(("token_embd", "output"), (config.vocab_size, width))
    random, form = np.random.default_rng(0), gguf.GGMLQuantizationType[kind]
    for name, shape in (shapes | {"output_norm": (width,)}).items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            weights = random.standard_normal(shape, np.float32) * config.initializer_range
            writer.add_tensor(f"{name}.weight", gguf.quantize(weights, form), raw_dtype=form)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def tokens_us(path, cached, threads, count):
    """The times of `count` tokens, each after `cached` others. Its cache of keys is float16."""
    settings = {"m": path, "p": 0, "n": 1, "d": cached, "t": threads, "r": count, "o": "json"}
    command = [PROGRAM, *(word for flag, x in settings.items() for word in (f"-{flag}", str(x)))]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{PROGRAM} failed:\n{done.stderr}")
    (result,) = json.loads(done.stdout)
    return [ns / 1e3 for ns in result["samples_ns"]]
