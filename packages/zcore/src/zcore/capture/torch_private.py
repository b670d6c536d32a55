"""Every private name of PyTorch and transformers that zcore uses. Look here first when a new release breaks capture.

tests/zcore/capture/test_torch_private.py checks what each one does, and that no other file of zcore or zsim uses any.
"""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch._C._autograd import _disable_profiler_legacy, _enable_profiler_legacy
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch._subclasses import fake_tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _python_dispatch

FakeTensor = fake_tensor.FakeTensor
DispatchMode = _python_dispatch.TorchDispatchMode
NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
"""What an op on fake tensors raises if its result, or the shape of its result, depends on their values."""

without_modes = _python_dispatch._disable_current_modes
below_autograd = torch._C._AutoDispatchBelowAutograd
is_dense = is_non_overlapping_and_dense_or_false
running_node: Callable[[], Any] = torch._C._current_autograd_node
next_node_number = torch._C._autograd._get_sequence_nr


class EagerDispatchMode(_python_dispatch.TorchDispatchMode):
    """A mode under which nothing is compiled, so its ops need no wrapper that guards against the compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def fake_mode() -> fake_tensor.FakeTensorMode:
    """Return a mode whose tensors raise when C++ asks for their address, instead of giving a null pointer."""
    mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
    mode._allow_unsafe_data_ptr_access = False
    return mode


PARAMETER_MARK = "_is_param"


def mark_as_parameter(tensor: torch.Tensor) -> torch.Tensor:
    """Make a tensor subclass pass `isinstance(tensor, nn.Parameter)`, as `nn.Parameter` itself does."""
    vars(tensor)[PARAMETER_MARK] = True
    return tensor


def wrapper_subclass(cls: type[torch.Tensor], like: torch.Tensor, dtype: torch.dtype) -> Any:
    """Return a tensor of this subclass that has no memory of its own."""
    return torch.Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=dtype, device=like.device)


SCALED_MM = torch.ops.aten._scaled_mm.default


def scaled_mm(
    left: torch.Tensor,
    right: torch.Tensor,
    left_scale: torch.Tensor,
    right_scale: torch.Tensor,
    dtype: torch.dtype,
    accumulates_coarsely: bool,
) -> torch.Tensor:
    """Multiply a row-major and a column-major float8 matrix."""
    return torch._scaled_mm(left, right, left_scale, right_scale, out_dtype=dtype, use_fast_accum=accumulates_coarsely)


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def schema(op: Any) -> Any:
    return op._schema


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def saves_argument(node: Any, name: str) -> bool:
    return hasattr(type(node), f"_raw_saved_{name}")


def is_autograd_engine(function_name: str | None) -> bool:
    """Tell whether this Python function is the one that calls autograd's C++ engine. A device's thread has none."""
    return function_name in ("_engine_run_backward", None)


def aten_overrides() -> contextlib.AbstractContextManager[torch.library.Library]:
    """Return a library whose kernels replace ATen's until the context ends."""
    return torch.library._scoped_library("aten", "IMPL")


def run_composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run ATen's own decomposition of `op`, whatever overrides it."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def has_cpu_autocast_rule(name: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "AutocastCPU")


def below_cpu_autocast() -> contextlib.AbstractContextManager[Any]:
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU))


def attention_order() -> list[SDPBackend]:
    return list(map(SDPBackend, torch._C._get_sdp_priority_order()))


@contextlib.contextmanager
def attention_ordered(first: Sequence[SDPBackend]) -> Iterator[None]:
    """Prefer these attention kernels. Unlike `sdpa_kernel`, this enables none that the user has disabled."""
    before = attention_order()
    torch._C._set_sdp_priority_order([backend.value for backend in dict.fromkeys((*first, *before))])
    try:
        yield
    finally:
        torch._C._set_sdp_priority_order([backend.value for backend in before])


def settle_attention_order(device: str) -> None:
    """Make PyTorch choose its order of attention kernels for this device, without running one or allocating memory.

    It puts cuDNN first on Hopper and Blackwell, but only when it first selects a kernel for real CUDA tensors
    (`priority_order` in sdp_utils.cpp). Until then `attention_order` reports an order that will never be used.
    """
    empty = torch.empty(0, 1, 1, 8, device=device)
    with sdpa_kernel(SDPBackend.MATH):
        torch._fused_sdp_choice(empty, empty, empty)


def with_peak_cpu_bytes(run: Callable[[], Any]) -> tuple[Any, int]:
    """Return the result of `run`, and the most CPU memory that it held at once on this thread."""
    # Unlike its successor, the legacy profiler keeps no state outside the thread, and starts in microseconds.
    _enable_profiler_legacy(ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig()))
    try:
        result = run()
    finally:
        threads = _disable_profiler_legacy()
    changes = (event.cpu_memory_usage() for events in threads for event in events)
    return result, max(itertools.accumulate(changes, initial=0))


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def backward_id() -> int:
    """Identifies the backward that this thread is running, or is -1. Reentrant checkpointing nests one in another."""
    return torch._C._current_graph_task_id()


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    tables = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    return [hook for table in tables for hook in table.values()]


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Set aside the caller's, such as those of a checkpoint around the model."""
    autograd, stack = torch._C._autograd, []
    while (hooks := autograd._top_saved_tensors_default_hooks(True)) is not None:
        stack.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(stack):
            autograd._push_saved_tensors_default_hooks(*hooks)


def local(tensor: Any) -> Any:
    """Return the very tensor that a DTensor wraps, with no op and no history. Anything else is returned as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def is_fake(value: object) -> bool:
    """AOTAutograd traces with functional tensors, which wrap fake ones."""
    return isinstance(local(value), (FakeTensor, FunctionalTensor))


@contextlib.contextmanager
def fake_process_group(ranks: int) -> Iterator[None]:
    """In this context, the process is rank 0 of a default group whose collectives move nothing."""
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache
    from torch.testing._internal.distributed.fake_pg import FakeStore

    excepthook = sys.excepthook  # A group puts the rank before each line of a traceback, and never stops.
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        yield
    finally:
        _clear_sharding_prop_cache()
        torch.distributed.destroy_process_group()
        sys.excepthook = excepthook


@contextlib.contextmanager
def unwatched_sharding_propagation() -> Iterator[None]:
    """DTensor finds the shape of a result by running the op on whole fake tensors. Hide that from dispatch modes.

    It then also caches what it finds, which under a fake mode it does not.
    """
    from torch.distributed.tensor._sharding_prop import ShardingPropagator

    def unwatched(method: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            with without_modes():
                return method(*args)

        return run

    sharding = unwatched(lambda propagator, schema: propagator.propagate_op_sharding(schema))
    with (
        patch.object(ShardingPropagator, "propagate_op_sharding_non_cached", sharding),
        patch.object(
            ShardingPropagator, "_propagate_tensor_meta", unwatched(ShardingPropagator._propagate_tensor_meta)
        ),
    ):
        yield


@contextlib.contextmanager
def meshes_on_cpu() -> Iterator[None]:
    """Every fake tensor is on the CPU, and DTensor would copy it to the device of a mesh of GPUs."""
    with patch.object(torch.distributed.device_mesh.DeviceMesh, "device_type", "cpu"):
        yield


def split_like(local: torch.Tensor, like: Any) -> torch.Tensor:
    """Return `local` as this rank's part of a DTensor that has the shape and the placements of `like`."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    spec = DTensorSpec(like.device_mesh, like.placements, TensorMeta(like.shape, like.stride(), local.dtype))
    return DTensor(local, spec, requires_grad=False)


def group_name_in(arguments: Any) -> str:
    """Return the name of the process group among the arguments of a `c10d` op, which come first of their kind."""
    boxed = next(each for each in arguments if isinstance(each, torch.ScriptObject))
    return str(torch.distributed.ProcessGroup.unbox(boxed).group_name)


def all_to_all(tensor: torch.Tensor, mesh: Any) -> torch.Tensor:
    """Send the i-th part of the first dimension to rank i. Its backward sends the gradient's parts back."""
    from torch.distributed._functional_collectives import all_to_all_single

    return all_to_all_single(tensor, None, None, mesh)


def compiled_call(module: nn.Module) -> Callable[..., Any] | None:
    """What `module.compile()` has made of the module's hooks and its `forward`."""
    return module._compiled_call_impl


def set_compiled_call(module: nn.Module, call: Callable[..., Any] | None) -> None:
    vars(module)["_compiled_call_impl"] = call


def is_compiled(module: nn.Module) -> bool:
    """Recognise `module.compile()`, a compiled `forward`, and the wrapper that `torch.compile(module)` returns."""
    return (
        module._compiled_call_impl is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
        or "_orig_mod" in module._modules
    )


def is_compiled_by_inductor(module: nn.Module) -> bool:
    """Of the back ends of `torch.compile`, only Inductor has a configuration to report."""
    calls = (module._compiled_call_impl, module.forward)
    return any(getattr(call, "get_compiler_config", lambda: None)() is not None for call in calls)


def supports_sdpa(model_class: Any) -> bool:
    return bool(model_class._supports_sdpa)


def supports_flash_library(model_class: Any) -> bool:
    return bool(model_class._supports_flash_attn and model_class._supports_attention_backend)


def set_attention(config: Any, attention: str) -> None:
    config._attn_implementation = attention


def experts_of(config: Any) -> str | None:
    """How the model that was built from this config runs its experts: "grouped_mm" or "eager"."""
    return getattr(config, "_experts_implementation", None)


def model_from_config(model_class: Any, config: Any, attention: str, **options: Any) -> Any:
    """Unless it is named, "sdpa" gives way to eager attention in those parts of a model that lack it."""
    named = None if attention == "sdpa" else attention
    return model_class._from_config(config, dtype=torch.float32, attn_implementation=named, **options)


def set_layer_checkpointing(layer: nn.Module, enabled: bool, checkpoint: Callable[..., Any]) -> None:
    """Choose for one layer of a transformers model, whose public methods choose only for all layers at once."""
    vars(layer).update(gradient_checkpointing=enabled, _gradient_checkpointing_func=checkpoint)
