"""`gathered`, which unshards a model's weights for evaluation and generation."""

import contextlib
import logging
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from zcore.schedule.inference import Streaming, lineage, plan_streaming, reserve_bytes, resting_bytes
from zrt.distributed.agreement import Agreement
from zrt.errors import RankError, StepError, describe
from zrt.inference.buckets import Gatherer
from zrt.inference.buffers import Buffers, TorchMemory
from zrt.inference.cost import Cost
from zrt.inference.gather_rounds import GatherRounds
from zrt.native import COMPUTE, Follow, NativeError
from zrt.torch_private.storage import can_move_storage, was_closed
from zrt.torch_private.tensors import version_of
from zrt.train.runtime import Runtime, runtime_of
from zrt.train.unshard_reshard import UNGATHERED

_UNGATHERED = (
    "The unsharded model does not fit the budget, so under zrt.gathered a weight has values only during the calls of "
    "the module that owns it, or that read it for the example batch. Call that module, or raise the budget."
)


@contextlib.contextmanager
def gathered(model: nn.Module, *, reserve: str | int | None = None) -> Iterator[Cost]:
    """Evaluate or generate, without gradients. Every rank enters and leaves; in between, each runs what it likes.

    Weights are gathered once if they fit the budget. Otherwise those that do not are gathered for every forward pass,
    a rank that has finished keeps gathering for the others, and a warning states the cost.

    Args:
        reserve: Memory to leave for activations and the cache of keys and values: "20GiB", "30%" of the budget, or
            bytes. By default, enough for a batch like the example that `shard` was given.
    """
    with gathered_for_cache(model, reserve, 0) as cost:
        yield cost


@contextlib.contextmanager
def gathered_for_cache(model: nn.Module, reserve: str | int | None, cache_bytes: int) -> Iterator[Cost]:
    """`gathered`, with room beside the reserve for keys and values of a known size."""
    runtime = runtime_of(model)
    if runtime.state.in_inference:
        raise StepError("this model is already under zrt.gathered")
    runtime.state.finish_step()
    with runtime.watchdog.during("zrt.gathered"), contextlib.closing(_Inference(runtime)) as inference:
        try:
            with torch.no_grad():
                yield inference.begin(model, reserve, cache_bytes)
                inference.end()
        except BaseException as error:
            if was_closed(error) or UNGATHERED in str(error):
                error.add_note(_UNGATHERED)
            inference.abandon(error)
            raise
    inference.refuse_writes()


class _Inference:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._gatherer = Gatherer(runtime)
        self._undo = contextlib.ExitStack()
        self._memory: TorchMemory | None = None
        self._rounds: GatherRounds | None = None
        self._versions: list[tuple[torch.Tensor, int]] = []
        self._callers: list[str] = []
        self._opened: list[bool] = []
        """For each module call that is running, whether it unsharded a window."""

    def begin(self, model: nn.Module, reserve: str | int | None, cache_bytes: int) -> Cost:
        runtime, gatherer = self._runtime, self._gatherer
        runtime.weights.check(model)
        runtime.executor.free_arena()
        streaming = self._agree(reserve, cache_bytes)
        if streaming.windows and runtime.group.rank == 0:
            logging.getLogger("zrt").warning("zrt.gathered: %s", str(streaming))

        runtime.state.cast_payloads()
        self._memory = memory = TorchMemory(gatherer.context, streaming.peak_bytes)
        if streaming.kept:
            kept = gatherer.bucket(streaming.kept)
            buffer = memory.tensors[memory.allocate(kept.size_bytes)]
            with runtime.watchdog.in_order():
                kept.gather(buffer)
                kept.wait()
            kept.unshard(buffer)
        buffers = Buffers(gatherer.context, memory, streaming.pool_bytes, streaming.calm_takes)
        cost = Cost(streaming, streaming.kept_bytes, buffers.pool.counts)
        self._rounds = GatherRounds(streaming, gatherer, buffers, cost)
        self._hook(model, self._rounds, streams=streaming.pool_bytes > 0)
        # Autocast would keep a cast of every weight, outside the budget and past the weight's next update.
        self._undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        held = [weight.as_split(weight.unsharded) for weight in runtime.weights.all]
        self._versions = [(tensor, version_of(tensor)) for tensor in held]
        runtime.weights.use(held)
        return cost

    def end(self) -> None:
        assert self._rounds is not None
        self._gatherer.watchdog.announce("leaving zrt.gathered")
        self._rounds.gather_for_others()

    def refuse_writes(self) -> None:
        for weight, (tensor, version) in zip(self._runtime.weights.all, self._versions, strict=True):
            if version_of(tensor) != version:
                raise StepError(
                    f"{weight.parameter.name} was changed under zrt.gathered, whose weights are copies, and the change "
                    "is lost: make it outside, on the shards"
                )

    def abandon(self, error: BaseException) -> None:
        """Finish the round after an error, so that training can go on if every rank has raised."""
        watchdog = self._gatherer.watchdog
        with contextlib.suppress(RankError):
            if self._rounds is not None:
                self._rounds.finish()
        watchdog.raised(f"gathered/{watchdog.collectives}", f"raised under zrt.gathered: {describe(error)}")

    def close(self) -> None:
        runtime, gatherer = self._runtime, self._gatherer
        self._undo.close()
        runtime.weights.use(runtime.weights.shards)
        for weight in runtime.weights.all:
            weight.memory.reshard()
        if self._memory is not None:
            try:
                gatherer.context.run(*(Follow(COMPUTE, each) for each in gatherer.streams.all))
                self._memory.tensors.clear()
                self._memory.empty_cache()
            except NativeError:  # A stream may be stuck in a transfer, whose buffers must last until it is closed.
                weakref.finalize(gatherer.context, self._memory.tensors.clear)
        gatherer.close()

    def _agree(self, reserve: str | int | None, cache_bytes: int) -> Streaming:
        """Every rank plans for the least room that any has."""
        planned = self._runtime.planned
        budget_bytes = planned.plan.budget_bytes
        own_bytes = self._unused_bytes() - reserve_bytes(planned.graph, planned.cluster, reserve, budget_bytes)
        own_bytes -= cache_bytes
        if not can_move_storage():  # Each weight is then copied out of the buffer that it was gathered into.
            own_bytes //= 2
        room_bytes = min(room for room, _ in self._gatherer.exchange(own_bytes, 0))
        if self._runtime.group.tensor:
            room_bytes = min(Agreement(self._runtime.group).all_gather("find room for its weights", lambda: room_bytes))
        streaming = plan_streaming(planned.graph, planned.cluster, room_bytes)
        if reserve is not None:  # The default errs on the high side, and the example's forward pass is known to fit.
            streaming.require_fit(budget_bytes)
        return streaming

    def _unused_bytes(self) -> int:
        planned, size = self._runtime.planned, self._runtime.group.shards.size
        allowed_bytes = planned.allocator_bytes
        if planned.device.type == "cuda":
            torch.cuda.empty_cache()
            unused_bytes = allowed_bytes - torch.cuda.memory_reserved(planned.device)
            return min(unused_bytes, torch.cuda.mem_get_info(planned.device)[0])
        # PyTorch does not count memory on a CPU, so what is in use is estimated from the graph.
        gradients = (weight.parameter for weight in self._runtime.weights.all if weight.shard.grad is not None)
        return allowed_bytes - resting_bytes(planned.graph, size) - sum(p.shard_bytes(size) for p in gradients)

    def _hook(self, model: nn.Module, rounds: GatherRounds, *, streams: bool) -> None:
        """`generate` calls parts of a model, such as its encoder, so any call may be the outermost."""
        graph = self._runtime.planned.graph
        # A hook inside a compiled module would recompile it, and one inside a block is needed only to gather.
        sealed = {*graph.leaf_modules, *(() if streams else graph.blocks)} - {""}
        enter, leave = torch.compiler.disable(self._enter), torch.compiler.disable(self._leave)
        for name, module in model.named_modules():
            above, windows = lineage(name)[:-1], rounds.windows_of(name)
            if not name or isinstance(module, torch.jit.ScriptModule) or next(module.parameters(), None) is None:
                continue
            if sealed.intersection(above):
                continue
            # These hooks surround the model's own, which may read weights.
            before = module.register_forward_pre_hook(partial(enter, name, windows), prepend=True, with_kwargs=True)
            after = module.register_forward_hook(partial(leave, name), always_call=True)
            self._undo.callback(before.remove)
            self._undo.callback(after.remove)
        self._undo.enter_context(self._runtime.state.inference(partial(self._forward, rounds.windows_of(""))))

    def _forward(
        self, windows: list[int], forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        try:
            args, kwargs = self._enter("", windows, None, args, kwargs) or (args, kwargs)
            return forward(*args, **kwargs)
        finally:
            self._leave("")

    def _enter(self, name: str, windows: list[int], module: object, args: Any, kwargs: Any) -> Any:
        assert self._rounds is not None
        outermost = not self._callers
        if outermost:
            self._gatherer.watchdog.check()
            if torch.is_grad_enabled():
                raise StepError("gradients are enabled under zrt.gathered, which cannot train: leave it first")
        opened = bool(windows) and self._rounds.enter(windows, self._callers)
        self._callers.append(name)
        self._opened.append(opened)
        return self._runtime.state.batches.place((args, kwargs)) if outermost else None

    def _leave(self, name: str, *_: object) -> None:
        assert self._rounds is not None
        if self._callers[-1:] != [name]:  # The pre-hook raised, so there is nothing to undo.
            return
        self._callers.pop()
        if self._opened.pop():
            self._rounds.leave()
        if not self._callers:
            self._rounds.finish()
