"""A config for each causal and vision-language architecture of transformers: its defaults, with a few layers."""

import json
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

LAYERS = 4
DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth", "decoder_layers", "encoder_layers")

CAUSAL = dict(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VISION_LANGUAGE = dict(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)

# Some defaults leave out what every real checkpoint's config gives.
REQUIRED = {"head_dim": 128, "num_key_value_heads": 8, "num_experts_per_tok": 2, "n_routed_experts": 8}
REQUIRED |= {"default_language": "en_XX"}


def write_config(folder: Path, model_type: str, architecture: str) -> str | None:
    """The path of the first of a few configs from which transformers itself can build the model, or else None."""
    try:
        whole = json.loads(transformers.CONFIG_MAPPING[model_type]().to_json_string(use_diff=False))
    except Exception:
        return None
    path = folder / f"{model_type}.json"
    whole = _consistent(whole)
    for settings in (_shallow(whole), _completed(_shallow(whole)), whole):
        path.write_text(json.dumps(settings | {"model_type": model_type, "architectures": [architecture]}))
        if _builds(path, getattr(transformers, architecture)) and settings.get("num_experts_per_tok", 1):
            return str(path)
    return None


def _builds(path: Path, model_class) -> bool:
    try:
        config = transformers.AutoConfig.from_pretrained(path)
        with torch.device("meta"):
            model_class(text if type(text := config.get_text_config()) is model_class.config_class else config)
    except Exception:
        return False
    return True


def _consistent(settings: dict) -> dict:
    """The defaults of a vision-language model's parts often do not match each other."""
    text, vision = settings.get("text_config") or {}, settings.get("vision_config") or {}
    if "hidden_size" in text and {"out_hidden_size", "embed_dim"} & vision.keys():
        vision["out_hidden_size" if "out_hidden_size" in vision else "hidden_size"] = text["hidden_size"]
    if text.get("model_type", "").startswith("glm4v"):  # These are GLM-4.5V's.
        text.update(head_dim=128, partial_rotary_factor=0.5)
        text["rope_parameters"]["partial_rotary_factor"] = 0.5
    if vision.get("model_type") == "siglip_vision_model" and "mm_tokens_per_image" in settings:  # Gemma 3's.
        vision.update(image_size=896, patch_size=14)
    for key in ("image_token_index", "video_token_index"):  # BLIP-2's checkpoints name one.
        if "qformer_config" in settings and settings.get(key, 0) is None:
            settings[key] = 4
    if "scale_factor" in settings and "image_size" in vision:  # SmolVLM's.
        vision.update(image_size=512, patch_size=16)
    return _completed(settings) if "default_language" in settings else settings


def _completed(settings: dict) -> dict:
    return {
        key: _completed(value) if isinstance(value, dict) else REQUIRED.get(key) if value is None else value
        for key, value in settings.items()
    }


def _shallow(settings: dict) -> dict:
    """Widths cost nothing without weights. Lists with an item for each layer are cut too."""
    small = {key: _shallow(value) if isinstance(value, dict) else value for key, value in settings.items()}
    for key in DEPTHS:
        if isinstance(layers := settings.get(key), int) and layers > LAYERS:
            lists = {name: each for name, each in settings.items() if isinstance(each, list) and len(each) == layers}
            small |= {key: LAYERS} | {name: each[:LAYERS] for name, each in lists.items()}
    return small
