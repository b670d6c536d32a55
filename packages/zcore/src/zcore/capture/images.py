"""Adds images to the batch of a vision-language model, in the form that its processor would give them."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from zcore.capture.anchors import tensors_in
from zcore.capture.kernels.cross_entropy import IGNORED
from zcore.capture.step import capture_step
from zcore.errors import InputError

SIDE = 896
"""An image has about this many pixels a side, if the model takes any size."""
INSTRUCTION_TOKENS = 32
MAX_PIXEL_BYTES = 2**31
_CAPTIONERS = ("git", "blip")


class _Counted(InputError):
    """Ends the trial capture that counts the tokens of the images."""


def needs_images(model: Any) -> bool:
    """Captioning models have no placeholder among their tokens, and cannot run on text alone."""
    takes_pixels = "pixel_values" in inspect.signature(model.forward).parameters
    return takes_pixels and (model.main_input_name == "pixel_values" or model.config.model_type in _CAPTIONERS)


def token_types(model: Any, tokens: Tensor) -> dict[str, Tensor]:
    """Some models must be told which tokens stand for images, even where none does."""
    keys = (key for key in inspect.signature(model.forward).parameters if key.endswith("token_type_ids"))
    marker = _marker(model.config)
    return {} if marker is None else {key: (tokens == marker).long() for key in keys}


def _marker(config: Any) -> int | None:
    """The token that an image's features replace. A model that takes only videos has one for those."""
    markers = (getattr(config, key, None) for key in ("image_token_id", "video_token_id"))
    return next((marker for marker in markers if marker is not None), None)


def add_images(model: Any, batch: dict[str, Tensor], count: int, name: str) -> list[str]:
    """Put `count` images at the start of each sample, in place of some of its text. Return notes."""
    config, tokens = model.config, batch["input_ids"]
    vision = getattr(config, "vision_config", None)
    marker: Any = _marker(config)
    if vision is None:
        raise InputError(f"{name} takes no images beside its text: leave out --images")
    if needs_images(model) and (marker is None or model.config.model_type in _CAPTIONERS):
        if count > 1:
            raise InputError(f"{name} takes one image for each sample, not {count:,}")
        batch["pixel_values"] = torch.zeros(len(tokens), 3, vision.image_size, vision.image_size, device="cpu")
        if "image_embeds_position_mask" in inspect.signature(model.forward).parameters:  # Kosmos-2 has no marker.
            places = torch.arange(tokens.shape[1], device="cpu").expand_as(tokens)
            batch["image_embeds_position_mask"] = places < config.latent_query_num
        return [f"Each sample has an image of {vision.image_size} x {vision.image_size} pixels."]
    side, each, images = _accepted_form(model, name, len(tokens), count)
    # One token of text stands before each image, and at least one after the last.
    if (needed := count * (each + 1) + 1) > tokens.shape[1]:
        raise InputError(
            f"{count:,} images take {count * each:,} tokens of {name}, which do not fit in a sample of "
            f"{tokens.shape[1]:,}: give --seq {needed} or more"
        )
    tokens[:, : needed - 1].unflatten(1, (count, each + 1))[:, :, 1:] = marker
    batch["labels"] = tokens.masked_fill(tokens.eq(marker), IGNORED)
    batch |= images | token_types(model, tokens)
    return [f"Each image has {side} x {side} pixels, and takes {each:,} of its sample's tokens."]


def _accepted_form(model: Any, name: str, samples: int, count: int) -> tuple[int, int, dict[str, Tensor]]:
    """Return an image's side and its number of tokens, with the images in the first form that the model takes."""
    causes = ["its config has no image_token_id"]
    if _marker(model.config) is not None:
        causes, accepted = [], inspect.signature(model.forward).parameters
        for side, images in _forms(model.config, model.config.vision_config, samples, count, accepted):
            try:
                capture_step(model, images, step=_count_tokens)
            except _Counted as counted:
                return side, counted.args[0] // (samples * count), images
            except InputError as error:
                causes.append(str(error))
    raise InputError(
        f"zeroplan cannot make up images for {name} ({causes[-1]}): write a file.py:function that returns "
        "the model and "
        "a batch from its processor"
    )


def _forms(
    config: Any, vision: Any, samples: int, count: int, accepted: Any
) -> Iterator[tuple[int, dict[str, Tensor]]]:
    """Yield an image's side, with each form in which some family of models takes images."""

    def number(key: str, default: int) -> int:
        value = getattr(vision, key, None) or getattr(config, key, None) or default
        return int(value[0] if isinstance(value, list | tuple) else value)

    def pixels(*shape: int) -> Tensor:
        if 4 * torch.Size(shape).numel() > MAX_PIXEL_BYTES:
            raise InputError(f"{samples * count:,} images in one micro-batch are more than zeroplan makes up")
        return torch.zeros(shape, device="cpu")

    def repeated(*values: int) -> Tensor:
        return torch.tensor([values] * (samples * count), device="cpu")

    patch, images = number("patch_size", 14), samples * count
    merge = number("spatial_merge_size", number("pooling_kernel_size", 1))
    across = SIDE // (patch * merge) * merge
    if "image_grid_thw" in accepted:
        patches, grid = pixels(images * across**2, 3 * number("temporal_patch_size", 1) * patch**2), (1, across, across)
        yield across * patch, {"pixel_values": patches, "image_grid_thw": repeated(*grid)}
        return
    if "image_position_ids" in accepted:
        places = torch.cartesian_prod(*[torch.arange(across, device="cpu")] * 2).flip(1).repeat(images, 1, 1)
        yield across * patch, {"pixel_values": pixels(images, across**2, 3 * patch**2), "image_position_ids": places}
        return
    side = across * patch if vision.model_type == "pixtral" else number("image_size", SIDE)
    if "qformer_input_ids" in accepted:  # InstructBLIP reads a short instruction beside each image, or two frames.
        instructions = {"qformer_input_ids": repeated(*range(1, 1 + INSTRUCTION_TOKENS))}
        frames = (2,) * (not hasattr(config, "image_token_id"))
        yield side, {"pixel_values": pixels(images, *frames, 3, side, side)} | instructions
        return
    sizes = {"image_sizes": repeated(side, side)} if "image_sizes" in accepted else {}
    if (grids := getattr(config, "image_grid_pinpoints", None)) is not None:  # The whole image comes with its tiles.
        tiles = 1 + min(height * width for height, width in grids) // side**2
        yield side, {"pixel_values": pixels(images, tiles, 3, side, side)} | sizes
    yield side, {"pixel_values": pixels(images, 3, side, side)}
    if sizes:
        yield side, {"pixel_values": pixels(images, 3, side, side)} | sizes
    # An image of zeros would count as padding here.
    if "pixel_attention_mask" in accepted:
        yield side, {"pixel_values": pixels(samples, count, 3, side, side).add_(1)}


def _count_tokens(model: Any, images: dict[str, Tensor]) -> None:
    found = (getattr(model, "get_image_features", None) or model.get_video_features)(**images)
    raise _Counted(sum(each.shape[:-1].numel() for each in tensors_in(getattr(found, "pooler_output", found))))
