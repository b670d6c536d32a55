"""Records what compiled modules run: the buffers and kernels of the code that Inductor writes for them.

That code is run on the capture's fake tensors. So what AOTAutograd saves for backward, what Inductor fuses, and when
each buffer is reused or freed all come from PyTorch's own passes.
"""

import ast
import contextlib
import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from zcore.capture import compiler_private, cuda
from zcore.capture.anchors import AnchorHooks
from zcore.capture.in_place import marked_linear
from zcore.capture.recorder import Recorder
from zcore.capture.work import distinct_bytes, dtype_name
from zcore.graph.work import Work

# In `tl.load(in_ptr0 + (r0_1 + 4096*x0), ...)`, consecutive elements lie along the reduced axis, r. They may also lie
# along the kept axis, x. A reduction that has accesses of both kinds cannot use wide loads for any of them.
_CONTIGUOUS_AXIS = re.compile(r"(?<=\d \+ \()(x\d+(?= \+ \d+\*r)|r0_\d+(?= \+ \d+\*x))")


@contextlib.contextmanager
def compiled_code(recorder: Recorder) -> Iterator[None]:
    """In this context, each function under `torch.compile` is recorded as the kernels that Inductor makes of it."""
    compiler_private.never_compile([*Recorder.callbacks(), *AnchorHooks.callbacks(), *cuda.CALLBACKS, marked_linear])
    with compiler_private.inductor_without_kernels(partial(_runner, recorder)):
        yield


def _runner(recorder: Recorder, source: str) -> Callable[[list[Any]], Any]:
    """Return the function `call` of Inductor's source, with its allocations and launches going to the recorder."""
    names: dict[str, Any] = {
        "torch": torch,
        "aten": torch.ops.aten,
        "inductor_ops": torch.ops.inductor,
        "extern_kernels": compiler_private.extern_kernels,
        "device": torch.device,
        "math": math,
        "inf": math.inf,
        "nan": math.nan,
        "empty_strided_cuda": _allocate,
        "empty_strided_cpu": _allocate,
        "reinterpret_tensor": _reinterpret,
        "copy_if_misaligned": lambda tensor: tensor,
        "get_raw_stream": lambda index: None,
    }
    module = ast.parse(source)
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(attr="triton"), [_, ast.Constant(str(text))])):
                names[name] = _Kernel(recorder, name, text)
    function = next(each for each in module.body if isinstance(each, ast.FunctionDef) and each.name == "call")
    exec(compile(ast.Module([_WithoutDevice().visit(function)], []), "<inductor>", "exec"), names)

    def run(inputs: list[Any]) -> Any:
        with compiler_private.without_view_tracking():
            return names["call"](inputs)

    return run


class _WithoutDevice(ast.NodeTransformer):
    """Removes the statements that select the GPU."""

    def visit_With(self, node: ast.With) -> Any:
        return [each for each in node.body if not ast.unparse(each).startswith("torch.cuda.set_device(")]


def _allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype)


def _reinterpret(tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0) -> Any:
    return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)


class _Kernel:
    """A Triton kernel that Inductor wrote. The names of its arguments say which it reads and which it writes."""

    def __init__(self, recorder: Recorder, name: str, source: str) -> None:
        self._recorder, self._name = recorder, name.rstrip("0123456789").rstrip("_")
        *_, function = (each for each in ast.parse(source).body if isinstance(each, ast.FunctionDef))
        self._arguments = [argument.arg for argument in function.args.args]
        self._transposes = len({found[0][0] for found in _CONTIGUOUS_AXIS.finditer(source)}) > 1

    def run(self, *values: Any, **options: Any) -> None:
        given = zip(self._arguments, values, strict=False)
        tensors = {name: value for name, value in given if isinstance(value, torch.Tensor)}
        read = [tensor for name, tensor in tensors.items() if not name.startswith("out_ptr")]
        written = [tensor for name, tensor in tensors.items() if not name.startswith("in_ptr")]
        work = Work("memory", dtype_name(written[0].dtype), moved_bytes=sum(map(distinct_bytes, (*read, *written))))
        if self._transposes:
            work = work._replace(dims=(sum(tensor.numel() for tensor in (*read, *written)),))
        self._recorder.launch(self._name, read, written, work)
