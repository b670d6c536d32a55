"""Runs a function on several ranks, each a process, with a time limit.

Importing torch and transformers takes seconds, so ranks are forked from a server that has done that once, and are
kept from case to case. Each case gets a process group of its own, since a failure spends one.
"""

import atexit
import contextlib
import dataclasses
import faulthandler
import functools
import gc
import importlib.util
import inspect
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from zcore.cost.devices import DEVICES
from zrt import stand_in

DEVICE = os.environ.get("ZEROPLAN_TEST_DEVICE", "cpu")
"""What the tests that are marked any_device train on. conftest.py sets it."""
BACKEND = "nccl" if DEVICE == "cuda" else "gloo"

_PRELOADED = ("torch", "torch._dynamo", "zrt.trial", "architectures", "transformers.models.qwen3.modeling_qwen3")
if DEVICE == "cuda" and importlib.util.find_spec("torchao"):
    # transformers then imports torchao, which starts CUDA, and CUDA does not work after a fork.
    _PRELOADED = _PRELOADED[:3]


class Raised(NamedTuple):
    """How a rank ended, if not by returning."""

    kind: str
    message: str
    traceback: str = ""


def run(ranks: int, function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
    """Each rank's result of `function(*args, **kwargs)`. It fails if any rank raises. See `attempt` for options."""
    outcomes = attempt(ranks, function, *args, **kwargs)
    failures = [f"rank {rank}: {o.traceback or o.message}" for rank, o in enumerate(outcomes) if isinstance(o, Raised)]
    if failures:
        raise AssertionError("\n".join(failures))
    return outcomes


def join(size: int, **rendezvous: Any) -> None:
    """Make the world of a rank that was started with `backend=None`."""
    import torch
    import torch.distributed as dist

    rank = int(os.environ["LOCAL_RANK"])
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group(BACKEND, rank=rank, world_size=size, **rendezvous)


def new_processes(
    count: int = 1, *, alone: bool = False, allocator: str = "default", **settings: Any
) -> dict[str, str]:
    """An `environment` for measuring memory or running a full-size job. The stand-in then computes only small tensors.

    With `alone`, the one process plays rank 0 of many. `settings` replace fields of the StandIn.
    """
    environment = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{allocator == 'expandable'}"}
    if stand_in.is_active():
        device = stand_in.StandIn.playing(DEVICES["H100"], count, alone=alone)
        environment |= dataclasses.replace(device, **settings).settings()
    return environment


def attempt(
    ranks: int,
    function: Callable[..., Any],
    *args: Any,
    backend: str | None = BACKEND,
    limit_s: float = 120,
    environment: dict[str, str] | None = None,
    **kwargs: Any,
) -> list[Any]:
    """As `run`, but a rank that raises or dies gives a Raised. With `backend=None` there is no process group.

    `function` must be defined at the top of a file, and return plain data. Outlasting `limit_s` fails the test.
    With an `environment` the ranks are new processes, which set those variables before they first use CUDA.
    On the stand-in device, a rank that has raced gives a Raised.
    """
    if backend == "nccl" or (backend is None and DEVICE == "cuda"):
        import torch

        if ranks > torch.cuda.device_count():
            pytest.skip(f"needs {ranks} GPUs, and PyTorch sees {torch.cuda.device_count()}")
    pool = _pool()
    if environment is not None:
        pool.close()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        workers = pool.take(ranks)
        store = Path(folder, "store").as_uri()
        source = (inspect.getfile(function), function.__name__)
        for rank, worker in enumerate(workers):
            worker.connection.send((source, args, kwargs, backend, store, rank, ranks, limit_s, environment))
        deadline = time.monotonic() + limit_s
        outcomes = []
        try:
            for rank, worker in enumerate(workers):
                if not worker.connection.poll(max(0, deadline - time.monotonic())):
                    raise TimeoutError(f"rank {rank} of {function.__name__} was still running after {limit_s} s")
                try:
                    outcomes.append(worker.connection.recv())
                except EOFError:
                    worker.process.join()
                    outcomes.append(Raised("died", f"exited with status {worker.process.exitcode}"))
        except BaseException:
            pool.close()
            raise
    # After a failure, a device may still hold work that never ends.
    if environment is not None or (backend == "nccl" and any(isinstance(outcome, Raised) for outcome in outcomes)):
        pool.close()
    return outcomes


class _Worker(NamedTuple):
    process: multiprocessing.Process
    connection: Connection


class _Pool:
    def __init__(self) -> None:
        self._forking = multiprocessing.get_context("forkserver")
        self._forking.set_forkserver_preload(list(_PRELOADED))
        self._workers: list[_Worker] = []
        atexit.register(self.close)

    def take(self, count: int) -> list[_Worker]:
        """A process keeps its rank for life, since DTensor's caches remember its place in a mesh."""
        for rank in range(count):
            if rank < len(self._workers) and self._workers[rank].process.is_alive():
                continue
            ours, theirs = self._forking.Pipe()
            process = self._forking.Process(target=_serve, args=(theirs,), daemon=True)
            with _environment(OMP_NUM_THREADS="1", PYTHONPATH=os.pathsep.join(sys.path)):
                process.start()
            theirs.close()
            self._workers[rank : rank + 1] = [_Worker(process, ours)]
        return self._workers[:count]

    def close(self) -> None:
        for worker in self._workers:
            worker.process.kill()
            worker.process.join()
        self._workers.clear()


@functools.cache
def _pool() -> _Pool:
    return _Pool()


@contextlib.contextmanager
def _environment(**variables: str):
    earlier = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(earlier)


@functools.cache
def _load(path: str) -> Any:
    """pytest imports test files under names that no other process can import."""
    spec = importlib.util.spec_from_file_location(f"ranks_{Path(path).stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _serve(connection: Connection) -> None:
    import torch
    import torch.distributed as dist
    import torch.distributed.tensor.debug

    gc.freeze()  # The libraries' objects would make every collection take a large part of a second.
    torch.backends.cudnn.allow_tf32 = False  # Results are compared with a CPU's.
    while True:
        (path, name), args, kwargs, backend, store, rank, ranks, limit_s, environment = connection.recv()
        faulthandler.dump_traceback_later(0.9 * limit_s)
        try:
            os.environ.update(environment or {}, LOCAL_RANK=str(rank))
            if backend == "nccl":
                torch.cuda.set_device(rank)
            if backend is not None:
                dist.init_process_group(
                    backend, store, timedelta(seconds=600 if backend == "nccl" else 60), world_size=ranks, rank=rank
                )
            outcome = getattr(_load(path), name)(*args, **kwargs)
        except BaseException as error:
            outcome = Raised(type(error).__name__, str(error), traceback.format_exc())
        gc.collect()
        if stand_in.is_active() and (races := [f for f in stand_in.take_faults() if _counts(f, outcome)]):
            message = "\n".join(races)
            outcome = Raised("StandInFault", message, message + "\n" + getattr(outcome, "traceback", ""))
        if dist.is_initialized() and not (backend == "nccl" and isinstance(outcome, Raised)):
            dist.destroy_process_group()
            # DTensor's cache would hand the next test an equal mesh whose process groups are gone.
            torch.distributed.tensor.debug._clear_sharding_prop_cache()
        if torch.cuda.is_initialized() and not isinstance(outcome, Raised):
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
        faulthandler.cancel_dump_traceback_later()
        connection.send(outcome)


def _counts(fault: str, outcome: Any) -> bool:
    """Ranks that were made to diverge send each other the wrong collectives, and are right to raise."""
    return fault.startswith("A race") or not isinstance(outcome, Raised)
