"""Every private name of Dynamo and Inductor that zcore uses. They take seconds to import, so they have their own file.

[Note: Inductor without a GPU]
Dynamo and AOTAutograd trace on fake tensors that claim the CPU, as the rest of a capture does. They hand Inductor a
forward and a backward graph, which need no autograd, and so can be moved to a fake GPU. Inductor then fuses and orders
them as it would for that GPU, and writes the Python function that allocates each buffer and launches each kernel. We
stop before Triton compiles the kernels, and take that function's source.
"""

import contextlib
import functools
import logging
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo import config as dynamo_config
from torch._dynamo import convert_frame, device_interface, pgo, trace_rules
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx, scheduler, select_algorithm, utils
from torch._inductor import config as inductor_config
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch.utils import _triton

from zcore.capture import torch_private

Runner = Callable[[str], Callable[[list[Any]], Any]]
"""Is given the source that Inductor wrote for a graph, and returns a function that runs it on a list of inputs."""

extern_kernels: Any = select_algorithm.extern_kernels
without_view_tracking = torch._C._AutoDispatchBelowADInplaceOrView

_GPU = torch.device("cuda", 0)
# Inductor reads these to decide where to split a long reduction, which adds a small buffer and a kernel.
_H100 = SimpleNamespace(
    name="H100", gcnArchName="", major=9, minor=0, multi_processor_count=132, warp_size=32, total_memory=80 * 2**30,
    regs_per_multiprocessor=2**16, max_threads_per_multi_processor=2048, max_threads_per_block=1024,
    L2_cache_size=50 * 2**20, shared_memory_per_block_optin=227 * 2**10,
)  # fmt: skip
# Caches would hold code that was never compiled, and the other settings run kernels or need their real addresses.
_SETTINGS = {
    "fx_graph_cache": False, "fx_graph_remote_cache": False, "graph_partition": False, "triton.cudagraphs": False,
    "max_autotune": False, "max_autotune_gemm": False, "benchmark_fusion": False, "cpp_wrapper": False,
    "triton.autotune_at_compile_time": False, "size_asserts": False, "alignment_asserts": False,
}  # fmt: skip


@contextlib.contextmanager
def inductor_without_kernels(runner: Runner) -> Iterator[None]:
    """In this context `torch.compile` works under a capture's modes, and `runner` runs the code that Inductor writes.

    Dynamo forgets each function that it meets here. Entries for fake tensors would count against its limit on
    recompiling, and a function that failed to compile would stay eager in training too. A process that had already
    compiled such a function compiles it again.
    """
    compiled: set[CodeType] = set()
    real: Any = compile_fx.compile_fx

    def to_source(graph: Any, inputs: Any, config_patches: dict[str, Any] | None = None, **options: Any) -> Any:
        # With `config_patches`, the real function would apply them and call this one again.
        with inductor_config.patch((config_patches or {}) | _SETTINGS):
            return real(graph, inputs, **options, inner_compile=functools.partial(_generate, runner))

    trace_rules.get_torch_obj_rule_map()  # It is made once, and must not hold the functions that a capture replaces.
    with contextlib.ExitStack() as stack:
        stack.callback(_forget_compiled, compiled)
        stack.enter_context(patch.object(convert_frame.input_codes, "add", compiled.add))
        stack.enter_context(patch.object(compile_fx, "compile_fx", to_source))
        stack.enter_context(patch.object(pgo, "_CODE_STATE", defaultdict(pgo.CodeState)))
        stack.enter_context(patch.object(torch_private.EagerDispatchMode, "ignore_compile_internals", lambda _: True))
        # A backward that is compiled on first use would be compiled under the capture's modes.
        functorch = torch._functorch.config.patch(enable_autograd_cache=False, force_non_lazy_backward_lowering=True)
        stack.enter_context(functorch)
        # What the compiler says of a model, it says again when the model really runs.
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        yield


def _forget_compiled(codes: Iterable[CodeType]) -> None:
    for code in codes:
        eval_frame.reset_code(code)


def compile_block(block: torch.nn.Module) -> None:
    """`block.compile()`, with the setting by which torchtitan lets the compiler trace through checkpointing.

    Without it, a layer that changes any global state in its forward runs eagerly, as those of transformers do.
    """
    block.compile()
    through_checkpoints = dynamo_config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
    torch_private.set_compiled_call(block, through_checkpoints(torch_private.compiled_call(block)))


def never_compile(functions: Iterable[Any]) -> None:
    """Dynamo leaves these alone, with all that they call, when PyTorch calls them from within compiled code."""
    skip = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)
    for function in functions:
        eval_frame.set_code_exec_strategy(function.__code__, skip)


def _generate(runner: Runner, module: Any, inputs: Sequence[Any], **options: Any) -> Callable[[list[Any]], Any]:
    """See [Note: Inductor without a GPU]."""
    sources: list[str] = []
    constants = _move_to_gpu(module)

    def keep_source(lowering: Any) -> Any:
        sources.append(lowering.codegen()[0].value)
        vars(lowering).update(cache_key="", cache_path="", cache_linemap=[])
        return SimpleNamespace(call=lambda _: None)

    def on_gpu(value: Any) -> Any:
        is_tensor = isinstance(value, torch.Tensor)
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_GPU) if is_tensor else value

    with detect_fake_mode(inputs) or torch_private.fake_mode():
        inputs = [on_gpu(value) for value in (*inputs, *constants)]
    with patch.object(GraphLowering, "compile_to_module", keep_source), _some_gpu():
        compile_fx.compile_fx_inner(module, inputs, **options)
    # A graph without kernels, such as one that only makes views, is left as it is.
    run = runner(sources[0]) if sources else torch.fx.Interpreter(module).boxed_run

    def call(arguments: list[Any]) -> Any:
        arguments += constants
        return run(arguments)

    vars(call)["_boxed_call"] = True
    return call


def _move_to_gpu(module: Any) -> list[torch.Tensor]:
    """Make the graph's new tensors on the GPU. Its constants have values on the CPU, so they become inputs."""
    graph, constants = module.graph, list[torch.Tensor]()
    last_input = [*graph.find_nodes(op="placeholder"), None][-2:][0]
    for node in list(graph.nodes):
        node.args, node.kwargs = torch.fx.node.map_aggregate(
            (node.args, node.kwargs), lambda value: _GPU if isinstance(value, torch.device) else value
        )
        if node.op == "get_attr" and isinstance(constant := getattr(module, node.target), torch.Tensor):
            with graph.inserting_after(last_input):
                last_input = graph.placeholder(f"constant_{len(constants)}")
            node.replace_all_uses_with(last_input)
            graph.erase_node(node)
            constants.append(constant)
    module.recompile()
    return constants


@contextlib.contextmanager
def _some_gpu() -> Iterator[None]:
    """A process that uses no GPU is told of an H100, so that it needs none and starts none."""
    with contextlib.ExitStack() as stack:
        if not torch.cuda.is_initialized():
            stack.callback(_forget_gpu)
            for owner, name, result in (
                (torch.cuda, "is_available", False),
                (torch.cuda, "get_device_properties", _H100),
                (torch.cuda, "current_device", 0),
                (device_interface.CudaInterface, "get_device_properties", _H100),
                (compile_fx, "get_cuda_device_context", contextlib.nullcontext()),
                (compile_fx, "_check_triton_bf16_support", None),
                (scheduler, "has_triton", True),
                (_triton, "triton_hash_with_backend", ""),
            ):
                stack.enter_context(patch.object(owner, name, lambda *_, result=result: result))
        yield


def _forget_gpu() -> None:
    for cached in (DeviceProperties.create, utils.is_big_gpu, _triton.has_triton):
        cached.cache_clear()
