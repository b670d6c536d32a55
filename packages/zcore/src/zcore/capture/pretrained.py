"""A transformers model and a synthetic batch for it, from a config. No remote code is ever run."""

import copy
from typing import Any, Literal

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from zcore.capture import torch_private
from zcore.capture.attention_choice import choose_attention, use_flash_library
from zcore.capture.images import add_images, needs_images, token_types
from zcore.capture.limits import MAX_LAYERS
from zcore.capture.sources import Config
from zcore.capture.workload import DEFAULT_SEQ, Workload
from zcore.errors import InputError, nearest

Task = Literal["causal", "masked", "seq2seq", "sequence-labels", "token-labels", "image"]

# Token ids are real even in a capture, since models look at them.
MAX_TOKENS = 2**26

_TASKS: tuple[tuple[Task, str], ...] = (
    ("seq2seq", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES"),
    ("masked", "MODEL_FOR_MASKED_LM_MAPPING_NAMES"),
    ("causal", "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"),
    ("causal", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES"),
    ("sequence-labels", "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES"),
    ("token-labels", "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES"),
    ("image", "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES"),
)


def build_pretrained(
    source: Config, workload: Workload, runs: bool
) -> tuple[nn.Module, dict[str, torch.Tensor], list[str]]:
    """Return the model, with random weights on the default device, a batch on the CPU, and notes."""
    notes: list[str] = []
    settings = copy.deepcopy(source.settings)
    settings.pop("quantization_config", None)  # quantization.py applies it to the finished model.
    model_type = settings.pop("model_type", "")
    if model_type not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{source.name} is of type {model_type!r}, which transformers {transformers.__version__} does not have "
            f"(the nearest is {nearest(model_type, transformers.CONFIG_MAPPING.keys())!r}), and remote code is never "
            "run. Upgrade transformers, or build the model in a file.py:function"
        )
    try:
        config = transformers.CONFIG_MAPPING[model_type].from_dict(settings)
        task, model_class = _architecture(source.name, config)
        if type(config.get_text_config()) is model_class.config_class:  # The class is a multimodal model's text part.
            config = config.get_text_config()
        seq = _seq(source.name, config, workload, notes)
        text = config.get_text_config()
        if not 1 <= (layers := getattr(text, "num_hidden_layers", 1)) <= MAX_LAYERS:
            raise InputError(f"{source.name} has {layers:,} layers: it must have from 1 to {MAX_LAYERS:,}")
        for part in (config, text):
            if hasattr(part, "use_cache"):
                part.use_cache = workload.use_cache
        # A window as long as the sequence masks nothing, yet transformers would give up flash attention over it.
        if getattr(text, "sliding_window", None) == seq:
            text.sliding_window = seq + 1
        attention = choose_attention(model_class, text, seq, workload, runs or task != "causal")
        notes += attention.notes if task != "image" else []
        experts = {"experts_implementation": "eager"} if workload.experts == "looped" else {}
        model = torch_private.model_from_config(model_class, config, attention.pytorch, **experts)
        if attention.uses_library:
            use_flash_library(model.config.get_text_config(), workload)
        if task == "causal" and model.loss_type is None:  # Otherwise transformers warns that it assumes so.
            model.loss_type = "ForCausalLM"
        batch = _batch(task, config, workload.batch, seq)
    except InputError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())
        if isinstance(error, KeyError):  # transformers looks names up in tables, and says only which name it missed.
            reason += "".join(f" is not a known {key}" for key in settings if (settings[key],) == error.args)
        raise InputError(f"cannot build {source.name} from its config: {type(error).__name__}: {reason}") from error
    if count := workload.images or int(task == "causal" and needs_images(model)):
        notes += add_images(model, batch, count, source.name)
    elif text is not config and (not config.is_encoder_decoder or hasattr(config, "vision_config")):
        batch |= token_types(model, batch["input_ids"])
        notes.append(
            "The batch is text only, so the parts of the model that take images or sound are held but idle. "
            "--images adds images."
        )
    if workload.packed is not None and not attention.uses_library:
        if task != "causal":
            raise InputError(f"--packed needs a causal language model, and {source.name} is not one")
        batch["position_ids"] = (torch.arange(seq, device="cpu") % workload.packed).repeat(workload.batch, 1)
    return model, batch, notes + _experts_notes(model, workload) + _cache_notes(source, task, workload)


def _experts_notes(model: Any, workload: Workload) -> list[str]:
    if not any(type(module).__name__.endswith("Experts") for module in model.modules()):
        return list(workload.ignored(["experts"], f"{type(model).__name__} has no stacked experts"))
    if torch_private.experts_of(model.config.get_text_config()) == "eager":
        return ["The experts run one after another, and the host waits for each one's count of tokens."]
    return [
        "The experts run as grouped products, as they do from transformers 5 on. Earlier releases, and many "
        "frameworks, loop over them, which can be many times slower: --experts looped shows that."
    ]


def _cache_notes(source: Config, task: Task, workload: Workload) -> list[str]:
    is_on = any(part.get("use_cache") for part in (source.settings, source.settings.get("text_config") or {}))
    if workload.use_cache or workload.checkpointing != "none" or task != "causal" or not is_on:
        return []
    return [
        "The config leaves use_cache on. It is taken to be off: if your script does not turn it off, give --use-cache."
    ]


def _architecture(name: str, config: Any) -> tuple[Task, Any]:
    """Return the class that the config names if it has a loss, else the model type's language-modelling class."""
    candidates: list[tuple[Task, str]] = []
    for task, mapping in _TASKS:
        classes = getattr(modeling_auto, mapping).get(config.model_type, ())
        candidates += [(task, each) for each in ((classes,) if isinstance(classes, str) else classes)]
    named = [candidate for candidate in candidates if candidate[1] in (config.architectures or ())]
    is_decoder = any(class_name.endswith("ForCausalLM") for _, class_name in named)
    # Florence-2 is an encoder-decoder that takes its images among its input tokens, as causal models do.
    takes_tokens = is_decoder or (hasattr(config, "image_token_id") and hasattr(config, "vision_config"))
    if not candidates or (config.is_encoder_decoder and candidates[0][0] != "seq2seq" and not takes_tokens):
        raise InputError(
            f"{name} is a {config.model_type} model, for which zeroplan cannot make up a batch: "
            "write a file.py:function that returns (model, batch)"
        )
    task, class_name = (named or candidates)[0]
    return task, getattr(transformers, class_name)


def _seq(name: str, config: Any, workload: Workload, notes: list[str]) -> int:
    text = config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "n_positions", None)
    # RoBERTa numbers its positions from the one after the padding token's id.
    if limit is not None and "roberta" in config.model_type:
        limit -= config.pad_token_id + 1
    if limit is None or limit < 1:
        limit = MAX_TOKENS
    seq = min(DEFAULT_SEQ, limit) if workload.seq is None else workload.seq
    if seq > limit:
        if not any(hasattr(text, key) for key in ("rope_parameters", "relative_attention_num_buckets")):
            raise InputError(f"{name} has positions for {limit:,} tokens, not {seq:,}: shorten the sequence")
        notes.append(f"The sequence of {seq:,} tokens is longer than the {limit:,} that {name} was made for.")
    if workload.batch * seq > MAX_TOKENS:
        raise InputError(f"{workload.batch:,} x {seq:,} tokens on one device is more than the limit of {MAX_TOKENS:,}")
    return int(seq)


def _batch(task: Task, config: Any, batch: int, seq: int) -> dict[str, torch.Tensor]:
    def below(high: int, *shape: int) -> torch.Tensor:
        return torch.randint(high, shape, device="cpu")

    if task == "image":
        size = getattr(config, "image_size", 224)
        shape = (batch, getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
        return {"pixel_values": torch.randn(shape), "labels": below(config.num_labels, batch)}
    text = config.get_text_config()
    tokens = below(text.vocab_size, batch, seq)
    # Padding and the placeholders for images and sound would send the model down other paths.
    special = {value for part in (config, text) for key, value in vars(part).items() if _is_token_id(key, value)}
    plain = min(set(range(len(special) + 1)) - special) % text.vocab_size
    tokens[torch.isin(tokens, torch.tensor(sorted(special), dtype=torch.int64, device="cpu"))] = plain
    if task == "sequence-labels":
        if isinstance(getattr(config, "eos_token_id", None), int):  # BART classifies by this token.
            tokens[:, -1] = config.eos_token_id
        return {"input_ids": tokens, "labels": below(config.num_labels, batch)}
    if task == "token-labels":
        return {"input_ids": tokens, "labels": below(config.num_labels, batch, seq)}
    return {"input_ids": tokens, "labels": tokens.clone()}


def _is_token_id(key: str, value: object) -> bool:
    return key.endswith(("_token_id", "_token_index")) and isinstance(value, int)
