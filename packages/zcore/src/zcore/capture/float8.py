"""Linear layers that multiply in float8: torchao's own for a real run, and a model of them for a capture.

The model issues the ops that torchao 0.18 issues and keeps each tensor for as long. So a capture needs no torchao.
"""

from collections.abc import Collection
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from zcore.capture import torch_private
from zcore.capture.extras import optional
from zcore.capture.payloads import Payload
from zcore.capture.workload import Workload
from zcore.errors import InputError

ALIGNMENT = 16
"""A float8 product needs its inner dimension, and the columns of its result, to be multiples of this."""

_E4M3 = torch.float8_e4m3fn
_LEAST_AMAX = 1e-12


class _Recipe(NamedTuple):
    is_rowwise: bool
    is_emulated: bool
    """A CPU multiplies the rounded values in float32."""
    is_gathered: bool
    """The all-gather brings the weight already in float8."""


class _Scaled(NamedTuple):
    data: torch.Tensor
    scale: torch.Tensor
    """The values were multiplied by this before they were rounded."""

    def t(self) -> "_Scaled":
        return _Scaled(self.data.t(), self.scale.t())


class _GatheredWeight(torch.Tensor):
    """A weight that was all-gathered in float8, with its scale.

    It is a subclass, as torchao's is, because the compiler then saves other tensors. Each subclass becomes two inputs
    of the graph, and AOTAutograd loses track of which inputs are weights. It then saves transposed copies of most.
    """

    _data: torch.Tensor
    _scale: torch.Tensor
    __torch_function__ = nn.Parameter.__torch_function__

    def __new__(cls, data: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> Self:
        weight: Self = torch_private.wrapper_subclass(cls, data, dtype)
        weight._data, weight._scale = data, scale
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"_GatheredWeight({self._data})"

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["_data", "_scale"], self.dtype

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], dtype: torch.dtype, *sizes: Any) -> "_GatheredWeight":
        return _GatheredWeight(inner["_data"], inner["_scale"], dtype)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        if function is not torch.ops.aten.detach.default:
            raise NotImplementedError(f"torchao does not support {function} on a weight that is all-gathered in float8")
        return cls(args[0]._data.detach(), args[0]._scale.detach(), args[0].dtype)


class Float8Linear(nn.Linear):
    """Under tensor parallelism a gathered weight stays a plain tensor, of which only the first bytes are read."""

    recipe: _Recipe

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if torch.is_autocast_enabled(input.device.type):
            input = input.to(torch.get_autocast_dtype(input.device.type))
        if hasattr(self.weight, "placements"):
            output = self._split_product(input, self.weight)
        else:
            output = _Product.apply(input, self.weight, *self.recipe)
        return output if self.bias is None else output + self.bias.to(output.dtype)

    def _split_product(self, input: Any, weight: Any) -> torch.Tensor:
        """Under tensor parallelism each rank scales its own parts."""
        from torch.distributed.tensor import DTensor, Partial, Shard  # DTensor is slow to import.

        by_columns = weight.placements[0].is_shard(0)
        own = input.to_local(grad_placements=[Partial()] if by_columns else None)
        output = _Product.apply(own, weight.to_local(), *self.recipe)
        placement = Shard(own.dim() - 1) if by_columns else Partial()
        split: torch.Tensor = DTensor.from_local(output, weight.device_mesh, [placement])
        return split


class _Product(torch.autograd.Function):
    """It saves its operands as they came, and each of the three products casts its own two again."""

    @staticmethod
    def forward(context: Any, input: torch.Tensor, weight: torch.Tensor, *choices: bool) -> torch.Tensor:
        recipe = _Recipe(*choices)
        if not recipe.is_emulated and any(size % ALIGNMENT for size in weight.shape):
            raise InputError(_unaligned("a rank's part of a weight", tuple(weight.shape)))
        if not recipe.is_emulated and (tokens := input.shape[:-1].numel()) % ALIGNMENT:
            raise InputError(_unaligned("a layer's input", (tokens, input.shape[-1])))
        context.save_for_backward(input, weight)
        context.recipe = recipe
        data, scale = _cast(input, _E4M3, -1, recipe)
        columns = _cast_weight(weight, 0, recipe)
        rows = _Scaled(data.reshape(-1, input.shape[-1]), scale.reshape(-1, 1) if recipe.is_rowwise else scale)
        product: torch.Tensor = _multiply(rows, columns, input.dtype, recipe, is_forward=True)
        return product.reshape(*input.shape[:-1], -1)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """torchao computes both gradients even where the weight is frozen."""
        (input, weight), recipe = context.saved_tensors, context.recipe
        dtype = _E4M3 if recipe.is_rowwise else torch.float8_e5m2
        gradient = gradient.reshape(-1, gradient.shape[-1])
        by_tokens, weights = _cast(gradient, dtype, -1, recipe), _cast_weight(weight, -1, recipe)
        of_input = _multiply(by_tokens, weights.t(), gradient.dtype, recipe).reshape(input.shape)
        inputs = input.reshape(-1, input.shape[-1])
        by_outputs, by_inputs = _cast(gradient, dtype, 0, recipe), _cast(inputs, _E4M3, 0, recipe)
        return of_input, _multiply(by_outputs.t(), by_inputs, gradient.dtype, recipe), *[None] * len(recipe)


def _cast(tensor: torch.Tensor, dtype: torch.dtype, dim: int, recipe: _Recipe) -> _Scaled:
    """Rowwise, the elements along `dim` share a scale, which is a power of two."""
    largest = torch.finfo(dtype).max
    amax = tensor.abs().amax(dim, keepdim=True) if recipe.is_rowwise else tensor.abs().max()
    scale = (largest / amax.double().clamp(min=_LEAST_AMAX)).float()
    if recipe.is_rowwise:
        scale = scale.log2().floor().exp2()
    scaled = tensor.float() * scale
    return _Scaled(scaled.clamp(-largest, largest).to(dtype), scale)


def _cast_weight(weight: torch.Tensor, dim: int, recipe: _Recipe) -> _Scaled:
    """Return the transposed weight in float8."""
    if not recipe.is_gathered:
        return _cast(weight.t(), _E4M3, dim, recipe)
    if isinstance(weight, _GatheredWeight):
        return _Scaled(weight._data.t(), weight._scale)
    data = weight.detach().view(_E4M3)[:, : weight.shape[1]]
    return _Scaled(data.t(), torch.empty((), dtype=torch.float32, device=weight.device))


def _multiply(left: _Scaled, right: _Scaled, dtype: torch.dtype, recipe: _Recipe, is_forward: bool = False) -> Any:
    rows = left.data if left.data.stride(1) == 1 else left.data.contiguous()
    columns = right.data if right.data.stride(0) == 1 else right.data.t().contiguous().t()
    if recipe.is_emulated:
        return torch.mm(rows.float() / left.scale, columns.float() / right.scale).to(dtype)
    scales = left.scale.reciprocal(), right.scale.reciprocal()
    if not recipe.is_rowwise:
        return torch_private.scaled_mm(rows, columns, *scales, dtype, is_forward)
    if is_forward:
        return torch_private.scaled_mm(rows, columns, *scales, torch.bfloat16, True).to(dtype)
    # The rowwise kernel is slow unless it accumulates coarsely, so a gradient is scaled after its product.
    factors, one = scales[0] * scales[1], scales[0].new_ones(())
    return torch_private.scaled_mm(rows, columns, one, one, torch.bfloat16, False).mul_(factors).to(dtype)


def _unaligned(what: str, shape: tuple[int, ...]) -> str:
    return (
        f"a float8 product needs both sides of each matrix to be multiples of {ALIGNMENT}, and {what} is "
        f"{shape[0]:,} x {shape[1]:,}: change --batch, --seq or the parallel degrees, or leave out --float8"
    )


def is_gathered_in_float8(module: nn.Module) -> bool:
    return isinstance(module, Float8Linear) and module.recipe.is_gathered


def suits_float8(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and not (layer.in_features % ALIGNMENT or layer.out_features % ALIGNMENT)


def convert_to_float8(model: nn.Module, names: Collection[str], workload: Workload, *, for_real: bool) -> None:
    """Convert these linear layers in place, with torchao if the model is to run."""
    recipe = _Recipe(workload.float8 == "rowwise", workload.target == "cpu", workload.gathers_float8)
    if not for_real:
        if workload.compile:  # As with torchao's function, Dynamo then leaves it whole for AOTAutograd to trace.
            torch.compiler.allow_in_graph(_Product)
        for layer in map(model.get_submodule, names):
            layer.__class__, vars(layer)["recipe"] = Float8Linear, recipe
            if recipe.is_gathered and workload.tp == 1:
                Payload(_E4M3, _GatheredWeight).attach_to(layer.get_parameter("weight"))
        return
    library = optional("torchao.float8", "--float8")
    config = library.Float8LinearConfig.from_recipe_name(workload.float8)
    changes = {"emulate": recipe.is_emulated, "enable_fsdp_float8_all_gather": recipe.is_gathered}
    config = library.Float8LinearConfig(**vars(config) | changes)
    library.convert_to_float8_training(model, module_filter_fn=lambda _, name: name in names, config=config)
