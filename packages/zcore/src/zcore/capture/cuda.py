"""The ops that a GPU runs differently from a CPU, and the memory that its kernels allocate without the dispatcher.

Fake tensors report the CPU as their device, so PyTorch's composite ops would choose CPU kernels. During a capture for a
GPU those ops are overridden in the dispatcher. The override therefore applies however the model calls them, and in
recomputation too.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from zcore.capture import torch_private
from zcore.capture.attention import attention, backward_scratch_bytes
from zcore.capture.kernels.launch import NAMESPACE
from zcore.graph.work import Work
from zcore.units import KIB

aten = torch.ops.aten

# Softmax keeps a row in shared memory only up to this size. A longer row is read again for each pass over it.
_SHARED_ROW_BYTES = 48 * KIB
_SECTOR_BYTES = 32
_COPIES = (aten._to_copy.default, aten.copy_.default, aten.clone.default)
# The common ops that CUDA's autocast runs in float32 and the CPU's leaves alone (ATen/autocast_mode.h).
_FLOAT32_INPUTS = (
    "layer_norm", "group_norm", "exp", "expm1", "log", "log1p", "log2", "log10", "reciprocal", "rsqrt", "softplus",
    "pow.Tensor_Scalar", "pow.Tensor_Tensor", "logsumexp", "cosine_similarity", "rms_norm",
    "upsample_nearest2d", "upsample_bilinear2d", "upsample_bicubic2d",
)  # fmt: skip
_FLOAT32_RESULTS = ("softmax.int", "log_softmax.int", "sum", "sum.dim_IntList", "cumsum", "linalg_vector_norm")


@contextlib.contextmanager
def gpu_kernels() -> Iterator[None]:
    """In this context, fake tensors get the kernels that a GPU would choose. Real tensors are not affected."""
    # With oneDNN on, an LSTM is one CPU kernel with a workspace that fake tensors cannot size.
    with torch_private.aten_overrides() as library, torch.backends.mkldnn.flags(False, None, None, None):
        kernels: dict[str, Callable[..., Any]]
        kernels = {"scaled_dot_product_attention": attention, "dropout": _dropout, "rms_norm": _rms_norm}
        for name, kernel in kernels.items():
            library.impl(name, partial(_if_fake, kernel, _overload(name)), "AutogradCPU")
        with warnings.catch_warnings(action="ignore"):
            for name in (*_FLOAT32_INPUTS, *_FLOAT32_RESULTS):
                if not torch_private.has_cpu_autocast_rule(name):
                    library.impl(name, partial(_in_float32, name), "AutocastCPU")
            library.impl("cross_entropy_loss", _cross_entropy, "AutocastCPU")
        yield


def scratch_bytes(function: Any, args: Any, work: Work) -> int:
    """Return the memory that a CUDA kernel needs beyond its results. BLAS workspaces are counted with the device."""
    if work.kernel == "attention-backward":
        if function.namespace == NAMESPACE:  # Its first results are the gradients of the query and the key.
            return backward_scratch_bytes(work, args[0][0].element_size(), args[0][1].shape[2])
        return backward_scratch_bytes(work, args[0].element_size())
    if function in (aten._softmax.default, aten._log_softmax.default, aten.native_layer_norm.default):
        return 0 if args[0].is_contiguous() else int(args[0].numel() * args[0].element_size())
    if function is aten._softmax_backward_data.default:  # It multiplies the gradient by the output first.
        return int(args[0].numel() * args[0].element_size())
    return 0


def gpu_work(function: Any, args: Any, work: Work, tensors: Sequence[torch.Tensor]) -> Work:
    """Add to `work` a CUDA kernel's extra passes over memory, and whatever keeps the kernel from using wide loads.

    `tensors` are the call's inputs, then its results.
    """
    if work.kernel == "gemm":
        matrices = [tensor for tensor in tensors[-3:] if tensor.dim() > 1 and min(tensor.shape[-2:]) > 1]
        return work._replace(unaligned=any(max(tensor.stride()[-2:]) % 2 for tensor in matrices))
    if work.kernel != "memory":
        return work
    if function in _COPIES or torch.Tag.pointwise in function.tags:
        if _is_vectorised(tensors):
            return work
        return work._replace(dims=(tensors[-1].numel(),), unaligned=_transposes(tensors))
    again: Sequence[torch.Tensor] = ()
    # The kernel makes one pass for the maximum, one for the sum and one for the result.
    if function in (aten._softmax.default, aten._log_softmax.default):
        again = [args[0]] * 2 if _has_long_rows(args[0], args[1]) else ()
    elif function is aten._log_softmax_backward_data.default:
        again = [args[0]] if _has_long_rows(args[0], args[2]) else ()
    elif function is aten._softmax_backward_data.default:  # The product in `scratch_bytes` is written and read.
        again = [args[0]] * 3
    elif function in (aten.native_layer_norm_backward.default, aten._fused_rms_norm_backward.default):
        again = args[:2]  # The weight's gradient has a kernel of its own.
    # Drawing a random number for each element costs about as much as computing each element's address.
    elif function is aten.native_dropout.default:
        work = work._replace(dims=(args[0].numel(),))
    # The kernel writes zeros, and then makes a strided copy.
    elif function in (aten.slice_backward.default, aten.select_backward.default):
        again, work = args[:1], work._replace(dims=(args[0].numel(),))
    return work._replace(moved_bytes=work.moved_bytes + sum(tensor.nbytes for tensor in again))


def _is_vectorised(tensors: Sequence[torch.Tensor]) -> bool:
    """TensorIterator loads several elements at once only if no operand is cast, broadcast or laid out differently."""
    arrays = [tensor for tensor in tensors if tensor.dim()]
    layouts = {tuple(pair for pair in zip(t.shape, t.stride(), strict=True) if pair[0] != 1) for t in arrays}
    return len(layouts) <= 1 and len({tensor.dtype for tensor in arrays} - {torch.bool}) <= 1


def _transposes(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether elements that are neighbours in the result lie in different memory sectors in some input."""
    result = tensors[-1]
    inner = min((dim for dim in range(result.dim()) if result.shape[dim] > 1), key=result.stride, default=None)
    inputs = (tensor for tensor in tensors[:-1] if tensor.shape == result.shape)
    return inner is not None and any(each.stride(inner) * each.element_size() >= _SECTOR_BYTES for each in inputs)


def _has_long_rows(tensor: torch.Tensor, dimension: int) -> bool:
    return tensor.dim() > 0 and tensor.shape[dimension] * tensor.element_size() > _SHARED_ROW_BYTES


def _overload(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _if_fake(kernel: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    result = kernel(*args, **kwargs) if torch_private.is_fake(args[0]) else None
    if result is None:
        return torch_private.run_composite(function, *args, **kwargs)
    return result


def _in_float32(name: str, *args: Any, **kwargs: Any) -> Any:
    def is_narrow(value: Any) -> bool:
        return torch_private.is_fake(value) and value.dtype in (torch.bfloat16, torch.float16)

    with torch_private.below_cpu_autocast():
        if name in _FLOAT32_INPUTS:
            args = tuple(value.float() if is_narrow(value) else value for value in args)
        elif is_narrow(args[0]) and not any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
            kwargs["dtype"] = torch.float32
        return _overload(name)(*args, **kwargs)


def _cross_entropy(scores: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """The CPU's autocast casts the scores to float32. CUDA's casts only their log-softmax, so both copies are kept."""
    scores = scores if torch_private.is_fake(scores) or scores.dtype == torch.float64 else scores.float()
    return torch_private.run_composite(aten.cross_entropy_loss.default, scores, *args, **kwargs)


def _dropout(tensor: torch.Tensor, p: float, train: bool) -> Any:
    """A GPU runs one kernel and saves a mask of one byte per element. A CPU saves a mask in the tensor's dtype."""
    return aten.native_dropout(tensor, p, train)[0] if train and 0 < p < 1 and tensor.numel() else None


def _rms_norm(tensor: torch.Tensor, shape: Any, weight: torch.Tensor | None = None, eps: float | None = None) -> Any:
    if weight is not None and weight.dtype != tensor.dtype:
        return None
    return _FusedRmsNorm.apply(tensor, shape, weight, eps)


class _FusedRmsNorm(torch.autograd.Function):
    """For a CPU tensor, autograd would take the fused op apart before it could be recorded."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, shape: Any, weight: torch.Tensor | None, eps: float | None) -> Any:
        with torch_private.below_autograd():
            result, scales = aten._fused_rms_norm(tensor, shape, weight, eps)
        context.shape = shape
        context.save_for_backward(tensor, scales, weight)
        return result

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        tensor, scales, weight = context.saved_tensors
        wanted = [context.needs_input_grad[0], context.needs_input_grad[2]]
        of_tensor, of_weight = aten._fused_rms_norm_backward(gradient, tensor, context.shape, scales, weight, wanted)
        return of_tensor, None, of_weight, None


CALLBACKS = (_if_fake, _in_float32, _cross_entropy)
"""The functions that PyTorch calls."""
