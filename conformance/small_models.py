"""Builds any transformers architecture small, with random weights, and makes up its inputs.

Every rule here goes by the name of a configuration's field or of an argument of `forward`, never by the model's.
"""

import contextlib
import dataclasses
import functools
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY, WIDTH, HEADS, IMAGE = 128, 64, 4, 64
MOST_PARAMETERS = 40_000_000
_DEPTH = r"(layers?|blocks)$|^(encoder_|decoder_)?depth$"
_WIDTHS = r"size|dim|channels|width|^d_|^n_(embd|inner)|^dff$|hidden|units"
_IMAGES = r"^(image|img)_size|window_size"
# Each attempt leaves the fields that match as they are.
_SPARED = [
    "^$",
    _IMAGES,
    _DEPTH,
    f"{_IMAGES}|{_DEPTH}|depths",
    f"^(?!vocab|num_hidden).*({_WIDTHS}|head)",
    "^(?!vocab)",
]
# Fields that some configurations leave empty, though their models need them.
_NEEDED = {"vocab_size": VOCABULARY, "pad_token_id": 1, "num_key_value_heads": HEADS, "num_experts_per_tok": 2}
_NEEDED |= {"head_dim": WIDTH // HEADS, "n_routed_experts": 8, "n_shared_experts": 1}
# The first that matches a field gives its largest value. None leaves it alone.
_LIMITS = [
    (r"vocab|^n_words", VOCABULARY),
    (r"^(image|img)_size", IMAGE),
    (r"sliding_window$|attention_window|^window_size|local_attention$|chunk_size|block_size|chunk_length", 8),
    (r"position|length|mel|feature_size|patch|kernel|stride|rate|_id$|_index$|^max_|input_dim|input_feat", None),
    (r"first_k_dense|num_dense_layers|topk_group|layer_offset|^n_shared", 1),
    (r"experts?_per_tok|top_?k$|selected_experts|^n_group$|^num_shared|layer_period", 2),
    (r"experts$", 8),
    (r"upsample_groups", WIDTH),
    (r"n_groups|conv_pos_embeddings|conv_pos_embedding_groups", 4),
    (r"qk_(rope|nope)_head_dim|rotary_dim", 8),
    (r"head_(dim|size)|^d_(kv|head)$|kv_channels|state_size|d_state|_rank$", WIDTH // HEADS),
    (r"heads?$", HEADS),
    (r"queries$", 10),
    (_WIDTHS, WIDTH),
]
_HEADS = [
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_DEPTH_ESTIMATION_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
]


def candidates(model_type):
    """Functions that build it, the smallest first. Fields depend on each other, so some make a model that fails."""
    return [functools.partial(_build, model_type, re.compile(spared)) for spared in _SPARED]


def _build(model_type, spared):
    """The model with its usual head, or else its base."""
    config = _shrunk(transformers.AutoConfig.for_model(model_type), spared, {})
    names = [heads[model_type] for heads in _HEADS if model_type in heads]
    if "input_features" in inspect.signature(_class_named(names[-1]).forward).parameters:
        names = names[-1:]  # The head would be a decoder that hears nothing.
    kind = _class_named(names[0])
    if kind.config_class is not type(config):
        config = config.get_text_config()
    with torch.device("meta"):
        if (count := sum(weight.numel() for weight in kind(config).parameters())) > MOST_PARAMETERS:
            raise ValueError(f"it still has {count} parameters")
    model = kind(config).eval()
    statistics = [buffer for name, buffer in model.named_buffers() if "running_" in name]
    with torch.no_grad():  # Zero biases and tiny scales would hide whole layers.
        for tensor in filter(torch.is_floating_point, [*model.parameters(), *statistics]):
            fan_in = max(tensor.shape[1:].numel(), 100)
            tensor += torch.randn_like(tensor) / fan_in**0.5
    return model


def calibrate(model, inputs):
    """Scales each batch norm to what reaches it. Else the signal fades, and rounding decides a later `topk`."""

    def measure(norm, arguments):
        norm.running_var *= arguments[0].var() / norm.running_var.mean()

    norms = [module for module in model.modules() if getattr(module, "running_var", None) is not None]
    with torch.no_grad(), contextlib.ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(measure))
        if norms:
            model(**inputs)


def _class_named(name):
    return getattr(transformers, name if isinstance(name, str) else name[0])


def _shrunk(config, spared, given):
    values = {field.name: vars(config).get(field.name) for field in dataclasses.fields(config)}
    depth = next((x for name, x in values.items() if re.search(_DEPTH, name) and type(x) is int), 0)
    by_layer = {name: x for name, x in values.items() if isinstance(x, list | tuple) and len(x) == depth > 7}
    # The first layer of each kind is kept.
    kinds = [repr([x[layer] for x in by_layer.values()]) for layer in range(depth)]
    cycle = max([2, *(len(x) for name, x in values.items() if name.endswith("_types") and x and name not in by_layer)])
    kept = range(depth) if spared.search("num_layers") else sorted({*range(cycle), *map(kinds.index, kinds)})[:4]
    changes = {name: [x[layer] for layer in kept] for name, x in by_layer.items()}
    for name, value in values.items():
        if isinstance(value, transformers.TimmBackboneConfig):  # It needs another library.
            changes[name] = _shrunk(transformers.ResNetConfig(), spared, {"out_indices": [2, 3, 4]})
        elif isinstance(value, transformers.PreTrainedConfig):
            changes[name] = _shrunk(value, spared, _set_by_parent(value))
        elif name not in changes and not spared.search(name):
            small = _shrunk_field(name, value, len(kept))
            changes |= {name: small} if small != value else {}
    if "num_key_value_heads" in changes and values["num_key_value_heads"] != values.get("num_attention_heads"):
        changes["num_key_value_heads"] = HEADS // 2
    for name, expansion in ("head_dim", "expand"), ("mamba_d_head", "mamba_expand"):
        if name in values and expansion in values:  # A state-space layer's heads fill its expanded width.
            changes[name] = WIDTH * values[expansion] // HEADS
    return type(config)(**given | changes)


def _set_by_parent(config):
    default = type(config)()
    names = [field.name for field in dataclasses.fields(config) if not field.name.startswith("_")] + ["out_indices"]
    return {name: getattr(config, name) for name in names if getattr(config, name, 0) != getattr(default, name, 0)}


def _shrunk_field(name, value, depth):
    if isinstance(value, list | tuple) and value and all(type(x) is int for x in value):
        if re.search(r"depths|block_repeats|block_sizes|num_blocks", name):
            return [min(x, 2 if position == 0 else 1) for position, x in enumerate(value)]
        return value if re.search(_DEPTH, name) else type(value)(_shrunk_field(name, x, depth) for x in value)
    if value is None:
        return _NEEDED.get(name)
    if type(value) is not int:
        return value
    if re.search(r"token_(id|index)$", name):
        return value if value < VOCABULARY else VOCABULARY - 1 - value % 8
    if re.search(_DEPTH, name) and not re.search("conv|feat|dense|encoder_blocks", name):
        return min(value, depth)
    limit = next((limit for pattern, limit in _LIMITS if re.search(pattern, name)), None)
    if limit is None:
        return value
    counts_several_heads = re.search(r"heads?$", name) and limit == HEADS and value > 1
    return HEADS if counts_several_heads else min(value, limit)


def inputs_for(model, batch, extent):
    """`extent` counts from 0, and chooses the lengths and the sizes of images. None is for the configuration's own."""
    config, parameters = model.config, inspect.signature(model.forward).parameters
    main = model.main_input_name if model.main_input_name in parameters else next(iter(parameters))
    length, inputs = (9, 14, 35)[extent or 0], {}
    if main == "input_ids":
        inputs[main] = torch.randint(4, VOCABULARY - 8, (batch, length))
    if main == "pixel_values" or (hasattr(config, "vision_config") and not hasattr(config, "image_token_id")):
        if "pixel_values" in parameters:
            inputs["pixel_values"] = _pixels(getattr(config, "vision_config", config), batch, extent)
        if "interpolate_pos_encoding" in parameters and extent is not None:
            inputs["interpolate_pos_encoding"] = True
    elif main in ("input_values", "input_features"):
        inputs[main] = _sound(config, main, batch, extent)
    if "attention_mask" in parameters and main in inputs and inputs[main].ndim == 2:
        positions = inputs[main].shape[1]
        inputs["attention_mask"] = (torch.arange(positions) < positions - 2 * torch.arange(batch)[:, None]).long()
    if "decoder_input_ids" in parameters:
        inputs["decoder_input_ids"] = torch.randint(4, VOCABULARY - 8, (batch, length // 2))
    return inputs


def _pixels(config, batch, extent):
    size = getattr(config, "image_size", None) or IMAGE
    sides = ((64, 64), (96, 64), (64, 128))[extent] if extent is not None else [size] * 2 if type(size) is int else size
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    return torch.randn(batch, *frames, getattr(config, "num_channels", 3), *sides)


def _sound(config, name, batch, extent):
    frames, bins = (40, 52, 75)[extent or 0], getattr(config, "num_mel_bins", None)
    if name == "input_values" and bins:
        return torch.randn(batch, config.max_length, bins)
    if name == "input_values":
        return torch.randn(batch, *[config.audio_channels] if hasattr(config, "audio_channels") else [], frames * 100)
    if bins and hasattr(config, "max_source_positions"):
        return torch.randn(batch, bins, 2 * config.max_source_positions)
    known = (getattr(config, field, None) for field in ("feature_projection_input_dim", "input_feat_per_channel"))
    return torch.randn(batch, frames, bins or next(filter(None, known), 80))
