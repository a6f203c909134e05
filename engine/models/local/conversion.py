"""SmolLM2's weights as an int8 CTranslate2 model. The stock converter would need torch."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from ctranslate2.specs import Activation, TransformerDecoderModelSpec
from numpy.typing import NDArray

_Weights: TypeAlias = Callable[[str], NDArray[np.float32]]


def convert(source: Path, target: Path) -> None:
    config = json.loads((source / "config.json").read_bytes())
    spec = TransformerDecoderModelSpec.from_config(
        config["num_hidden_layers"],
        config["num_attention_heads"],
        num_heads_kv=config["num_key_value_heads"],
        activation=Activation.SWISH,
        pre_norm=True,
        ffn_glu=True,
        rms_norm=True,
        rotary_dim=0,
        rotary_interleave=False,
        rotary_base=config["rope_theta"],
    )
    _fill(spec.decoder, _read_weights(source / "model.safetensors"))
    ids = json.loads((source / "vocab.json").read_bytes())
    spec.register_vocabulary(sorted(ids, key=ids.get))
    spec.config.bos_token = "<|im_start|>"
    spec.config.eos_token = "<|im_end|>"
    spec.config.unk_token = "<|endoftext|>"
    spec.config.layer_norm_epsilon = config["rms_norm_eps"]
    spec.validate()
    spec.optimize(quantization="int8")
    target.mkdir(exist_ok=True)
    spec.save(str(target))
    shutil.copy(source / "tokenizer.json", target)


def _fill(decoder: Any, weights: _Weights) -> None:
    decoder.scale_embeddings = False
    decoder.embeddings.weight = decoder.projection.weight = weights("embed_tokens")
    decoder.layer_norm.gamma = weights("norm")
    for number, layer in enumerate(decoder.layer):
        attention, ffn, prefix = layer.self_attention, layer.ffn, f"layers.{number}"
        attention.layer_norm.gamma = weights(f"{prefix}.input_layernorm")
        attention.linear[0].weight = np.concatenate(
            [weights(f"{prefix}.self_attn.{part}_proj") for part in "qkv"]
        )
        attention.linear[1].weight = weights(f"{prefix}.self_attn.o_proj")
        ffn.layer_norm.gamma = weights(f"{prefix}.post_attention_layernorm")
        ffn.linear_0.weight = weights(f"{prefix}.mlp.gate_proj")
        ffn.linear_0_noact.weight = weights(f"{prefix}.mlp.up_proj")
        ffn.linear_1.weight = weights(f"{prefix}.mlp.down_proj")


def _read_weights(path: Path) -> _Weights:
    """The tensors are bfloat16, which the safetensors library cannot hand to NumPy."""
    content = np.memmap(path, mode="r")
    data_start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    header = json.loads(content[8:data_start].tobytes())

    def tensor(name: str) -> NDArray[np.float32]:
        entry = header[f"model.{name}.weight"]
        start, end = (data_start + offset for offset in entry["data_offsets"])
        # A bfloat16 is the upper half of a float32.
        widened = np.array(content[start:end].view("<u2"), dtype=np.uint32) << np.uint32(16)
        return widened.view(np.float32).reshape(entry["shape"])

    return tensor
