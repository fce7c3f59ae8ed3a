"""One small model with random weights for each timm family and each transformers model type."""

import contextlib
import functools
import hashlib
import inspect
import re

import timm
import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

MOST_PARAMETERS = 12e6
SMALL = "zepto atto femto pico nano xxs micro mini tiny xs b0 n0 _ti _t _s 18 small 26 50".split()  # noqa: SIM905
SIZES = {
    r"(num_|n_)?\w*(hidden_layers|layers|_layer|blocks)": 2,
    r"hidden_size|d_model|n_embd|dim|emb_dim|embed_dim|\w*embedding_size|word_embed_proj_dim": 64,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)|d_ff|dff|n_inner|d_inner|hidden_dim": 96,
    r"\w*(attention_heads|num_heads|key_value_heads|kv_heads)|n_heads?": 4,
    r"head_dim|d_kv|d_head|kv_channels|rotary_dim": 16,
    r"\w*vocab_size\w*": 256,
    r"(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok\w*|top_k_experts": 2,
    r"n_group|topk_group": 1,
    r"max_position_embeddings|n_positions": 128,
    r"image_size": 64,
    r"\w*chunk_size|\w*d_state|\w*state_size": 8,
}


def names():
    """In an order that mixes the libraries, and stays when one of them grows."""
    every = [f"timm:{family}" for family in timm.list_modules()]
    every += [f"transformers:{kind}" for kind in MODEL_MAPPING_NAMES]
    return sorted(every, key=_number)


def is_unopened(name):
    return _number(name) % 5 == 0


def is_fourth(name):
    return _number(name) // 5 % 4 == 0


def _number(name):
    return int(hashlib.sha256(name.encode()).hexdigest()[:8], 16)


def build(name):
    """The model and a function that draws its inputs. It raises where none can be made small."""
    torch.manual_seed(0)
    library, _, kind = name.partition(":")
    model, draw = (_timm if library == "timm" else _transformer)(kind)
    if (count := sum(p.numel() for p in model.parameters())) > MOST_PARAMETERS:
        raise ValueError(f"it has {count:,} parameters")
    _awaken(model, draw)
    return model, draw


def _awaken(model, draw):
    """Weights that start at zero would hide their branch, and norms need statistics."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point() and parameter.abs().max() < 1e-3:
                parameter.normal_(0, 0.1)
        norms = [
            m for m in model.eval().modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)
        ]
        for norm in norms:
            norm.train().momentum = None
        if norms:
            model(*map(torch.cat, zip(*(draw() for _ in range(8)), strict=True)))
        if not all(output.isfinite().all() for output in tree_leaves(model.eval()(*draw()))):
            raise ValueError("its outputs are not finite")


def _timm(family):
    def smallness(name):
        return next((place for place, word in enumerate(SMALL) if word in name), len(SMALL)), name

    name = min(timm.list_models(module=family), key=smallness)
    with torch.device("meta"):
        outline = timm.create_model(name)
    if sum(p.numel() for p in outline.parameters()) > 8 * MOST_PARAMETERS:
        raise ValueError(f"{name} is too large")
    for options, side in (({"img_size": 64}, 64), ({}, 64), ({}, 96), ({}, None)):
        with contextlib.suppress(Exception if side else ()):
            model = timm.create_model(name, num_classes=10, **options).eval()
            shape = (3, side, side) if side else model.default_cfg["input_size"]
            _shorten(model, torch.randn(1, *shape))
            return model, lambda: (torch.randn(1, *shape),)  # noqa: B023


@torch.no_grad()
def _shorten(model, image):
    """Keep two of each run of like blocks, where the model still works."""
    model(image)
    for stack in [m for m in model.modules() if isinstance(m, nn.Sequential | nn.ModuleList)]:
        blocks = dict(stack._modules)
        if len(blocks) > 2 and len({type(block) for block in [*blocks.values()][1:]}) == 1:
            stack._modules = dict([*blocks.items()][:2])
            try:
                model(image)
            except Exception:
                stack._modules = blocks


class _Transformer(nn.Module):
    def __init__(self, model, arguments):
        super().__init__()
        self.model, self.arguments = model, arguments

    def forward(self, *inputs):
        return self.model(**dict(zip(self.arguments, inputs, strict=True)))[0]


def _shrunk(config):
    given = {}
    for key, value in config.to_dict().items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(part := getattr(config, key, None), transformers.PretrainedConfig):
            given[key] = _shrunk(part)
        elif key == "embed_dim" and "depths" in config.to_dict():
            given[key] = 24
        elif type(value) is int and size:
            given[key] = min(value, size)
        elif type(value) is int and key.endswith(("token_id", "_index")) and value > 255:
            given[key] = 1
        elif key == "depths" and isinstance(value, list | tuple):
            given[key] = [1] * len(value)
    return type(config)(**given)


def _transformer(kind):
    config = _shrunk(transformers.AutoConfig.for_model(kind))
    config.use_cache = False
    with torch.device("meta"):
        outline = transformers.AutoModel.from_config(config)
    if (count := sum(p.numel() for p in outline.parameters())) > MOST_PARAMETERS:
        raise ValueError(f"it has {count:,} parameters")
    model = transformers.AutoModel.from_config(config, dtype=torch.float32).eval()
    tokens = functools.partial(torch.randint, 4, 30, (1, 12))
    side = getattr(getattr(config, "vision_config", config), "image_size", 64)
    image = (1, getattr(config, "num_channels", 3), *((side,) * 2 if type(side) is int else side))
    draws = {
        "input_ids": tokens,
        "pixel_values": functools.partial(torch.randn, image),
        "input_values": functools.partial(torch.randn, 1, 2000),
    }
    takes = inspect.signature(model.forward).parameters
    arguments = {model.main_input_name: draws[model.main_input_name]}
    if "decoder_input_ids" in takes and config.is_encoder_decoder:
        arguments["decoder_input_ids"] = tokens
    if "pixel_values" in takes and "logit_scale" in dict(model.named_parameters()):
        arguments["pixel_values"] = draws["pixel_values"]
    if model.main_input_name == "input_ids" and "attention_mask" in takes:
        arguments["attention_mask"] = lambda: (
            torch.arange(12) < torch.randint(8, 13, (1, 1))
        ).long()
    return _Transformer(model, [*arguments]), lambda: tuple(draw() for draw in arguments.values())
