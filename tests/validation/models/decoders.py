"""Llama, Gemma, Mistral and Mixtral as transformers 4.46 and 4.48 ran them.

Later releases save memory: they no longer copy the logits to shift them, nor keys and values for every query head.
"""

from functools import partial

import torch
from parts import EagerNorm, GatedMlp, linear, recompute, recompute_kinds, shifted_loss, tokens, whole_slices
from spelling import spelled
from torch import nn
from torch.nn import functional

from zcore.capture.four_bit import FourBit, convert_to_four_bit
from zcore.capture.kernels.cross_entropy import LigerLoss, Squash
from zcore.capture.presets import PRESETS, Preset

GEMMA_2B = Preset("gemma", 2048, 18, 8, 1, 256, 16384, 256000, 8192)
EXPERTS, EXPERTS_PER_TOKEN = 8, 2


class GemmaNorm(EagerNorm):
    def forward(self, hidden):
        unit = self.unit(hidden.float())
        return (unit * (1 + self.weight.float())).to(hidden.dtype)


class InPlaceLoss(torch.autograd.Function):
    """fms-acceleration's Triton cross entropy, which overwrites the logits with their gradient."""

    @staticmethod
    def forward(context, logits):
        context.save_for_backward(logits)
        return logits.sum(-1).mean()

    @staticmethod
    def backward(context, gradient):
        return context.saved_tensors[0].data.mul_(gradient)


class Rotary(nn.Module):
    def __init__(self, head_size: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.ones(head_size // 2))

    def forward(self, like):
        half = torch.arange(like.shape[1]).float()[:, None] * self.frequencies
        angles = torch.cat((half, half), -1)
        return angles.cos().to(like.dtype), angles.sin().to(like.dtype)


class Adapted(nn.Module):
    """PEFT keeps LoRA's weights in float32, so it casts their input up and the sum back down."""

    def __init__(self, base: nn.Linear, rank: int, autocast: bool) -> None:
        super().__init__()
        self.dtype = torch.bfloat16 if autocast else torch.float32
        self.base, self.down, self.up = base, linear(base.in_features, rank), linear(rank, base.out_features)

    def forward(self, hidden):
        result = self.base(hidden)
        narrow = functional.linear(
            functional.dropout(hidden.float(), 0.1).to(self.dtype), self.down.weight.to(self.dtype)
        )
        return (result + functional.linear(narrow, self.up.weight.to(self.dtype)) * 1.0).to(result.dtype)


class Attention(nn.Module):
    def __init__(self, shape: Preset, repeats: bool) -> None:
        super().__init__()
        self.head_size, self.sharing = shape.head_size, shape.heads // shape.key_heads if repeats else 1
        wide, narrow = shape.heads * shape.head_size, shape.key_heads * shape.head_size
        self.query, self.key = linear(shape.hidden, wide), linear(shape.hidden, narrow)
        self.value, self.out = linear(shape.hidden, narrow), linear(wide, shape.hidden)
        self.rotary = Rotary(shape.head_size) if shape.model_type == "gemma" else None

    def forward(self, hidden, angles, cache):
        query, key, value = [
            project(hidden).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        ]
        cosine, sine = self.rotary(value.transpose(1, 2)) if self.rotary else angles
        query, key = [each * cosine + self.swapped(each) * sine for each in (query, key)]
        if cache is not None:
            cache += key, value
        if self.sharing > 1:
            key, value = self.repeated(key), self.repeated(value)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        mixed = mixed.transpose(1, 2).contiguous().flatten(2)
        return self.out(mixed)

    def repeated(self, heads):
        return whole_slices(heads, 0, 1, 2, 3).unsqueeze(2).expand(-1, -1, self.sharing, -1, -1).flatten(1, 2)

    def swapped(self, heads):
        first, second = heads[..., : self.head_size // 2], heads[..., self.head_size // 2 :]
        return torch.cat((-second, first), -1)


class Experts(nn.Module):
    """A loop over experts, each taken to get an equal share of the tokens."""

    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.router = linear(width, EXPERTS)
        self.experts = nn.ModuleList(GatedMlp(width, inner) for _ in range(EXPERTS))

    def forward(self, hidden):
        rows = hidden.flatten(0, 1)
        weights, chosen = self.router(rows).softmax(-1, torch.float32).topk(EXPERTS_PER_TOKEN)
        weights = (weights / weights.sum(-1, keepdim=True)).to(rows.dtype).view(-1, 1)
        result = torch.zeros_like(rows)
        for expert, choices in zip(self.experts, chosen.flatten().argsort().chunk(EXPERTS), strict=True):
            torch.ones(1).nonzero()  # transformers finds the expert's tokens with `torch.where`, and so waits for them.
            routed = choices // EXPERTS_PER_TOKEN
            result.index_add_(0, routed, expert(rows[routed]) * weights[choices])
        return result.view_as(hidden)


class Block(nn.Module):
    def __init__(self, shape: Preset, repeats: bool) -> None:
        super().__init__()
        gemma = shape.model_type == "gemma"
        mlp = Experts if shape.model_type == "mixtral" else GatedMlp
        mlp = partial(mlp, activation=partial(functional.gelu, approximate="tanh")) if gemma else mlp
        self.attention, self.mlp = Attention(shape, repeats), mlp(shape.hidden, shape.feed_forward)
        self.first_norm, self.second_norm = ((GemmaNorm if gemma else EagerNorm)(shape.hidden) for _ in range(2))

    def forward(self, hidden, angles, cache):
        residual, hidden = hidden, self.first_norm(hidden)
        hidden = self.attention(hidden, angles, cache)
        residual = hidden = residual + hidden
        hidden = self.second_norm(hidden)
        hidden = self.mlp(hidden)
        return residual + hidden


class Decoder(nn.Module):
    def __init__(self, shape: Preset, trainer: bool) -> None:
        """Under `trainer`: release 4.48, flash-attn, and no key-value cache. Otherwise 4.46 and its defaults."""
        super().__init__()
        self.gemma, self.trainer, self.loss = shape.model_type == "gemma", trainer, "plain"
        self.embedding = nn.Embedding(shape.vocabulary, shape.hidden)
        self.layers = nn.ModuleList(Block(shape, repeats=not trainer) for _ in range(shape.layers))
        self.norm, self.rotary = (GemmaNorm if self.gemma else EagerNorm)(shape.hidden), Rotary(shape.head_size)
        self.head = linear(shape.hidden, shape.vocabulary)
        if self.gemma or shape.config()["tie_word_embeddings"]:
            self.head.weight = self.embedding.weight

    def final_states(self, input_ids, cache):
        embedded = self.embedding(input_ids).requires_grad_()  # Reentrant checkpointing needs it when that is frozen.
        hidden = embedded * embedded.shape[-1] ** 0.5 if self.gemma else embedded
        angles = None if self.gemma else self.rotary(hidden)
        for layer in self.layers:
            hidden = layer(hidden, angles, cache)
        return self.norm(hidden)

    def forward(self, input_ids, labels):
        cache = None if self.trainer else []
        hidden = self.final_states(input_ids, cache)
        if self.loss == "liger":
            rows, wanted = hidden[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
            return LigerLoss.apply(rows, self.head.weight, None, wanted, torch.ones(len(rows)), Squash())
        logits = self.head(whole_slices(hidden, 0, 1, 2))
        if self.loss == "triton":  # Release 4.45 replaced the logits with their float32 copy.
            logits = logits.float()
            return InPlaceLoss.apply(whole_slices(logits[:, :-1], 2).contiguous())
        return shifted_loss(logits.float(), labels)


def plain_loop(preset, batch, seq, checkpointed=False):
    """As mem-run-estimator's `exp_utils.py` sets a model up. It recomputes only the MLPs and the norms."""
    model = Decoder(GEMMA_2B if preset == "gemma-2b" else PRESETS[preset], trainer=False)
    if checkpointed:
        recompute_kinds(model, GatedMlp, EagerNorm)
    return model, tokens(batch, seq)


def trainer(preset, batch, seq, lora=0, leaks=False, loss="plain", nf4=False, autocast=False):
    """As fms-acceleration's benchmarks set one up, with the Trainer's default of reentrant checkpointing.

    With a "triton" or a "liger" loss, its norms are single kernels too.
    """
    model = Decoder(PRESETS[preset], trainer=True)
    model.loss = loss
    for name, module in list(model.named_modules()):
        if loss != "plain" and isinstance(module, EagerNorm):
            model.set_submodule(name, nn.RMSNorm(len(module.weight)))
    if nf4:
        layers = [name for name, module in model.layers.named_modules() if isinstance(module, nn.Linear)]
        convert_to_four_bit(model.layers, layers, FourBit("nf4", True, torch.bfloat16, torch.bfloat16), None)
    if lora:
        model.requires_grad_(False)
        for layer in model.layers:
            for name, projection in layer.attention.named_children():
                setattr(layer.attention, name, Adapted(projection, lora, autocast))
    if leaks:
        for layer in model.layers:
            layer.forward = partial(_leaking, layer, layer.forward)
    recompute(model.layers, reentrant=True)
    return model, tokens(batch, seq)


def _leaking(layer, forward, hidden, *args):
    """FSDP1 hooks the inputs of a frozen block, and removes the hooks when backward ends.

    Under reentrant checkpointing the input is a leaf, so until then the hook keeps it alive, with its gradient.
    """
    if torch.is_grad_enabled():
        layer.leaked = hidden
    return forward(hidden, *args)


__getattr__ = spelled(plain_loop, trainer)
