"""The position within the plan's step, and the ways of leaving a micro-batch or a step before its end.

A step that ends early runs its remaining entries with zeros for the missing gradients. That costs traffic, but leaves
the plan's order and its memory bound intact.
"""

from collections.abc import Callable, Sequence

import torch

from zrt.train.executor import Executor
from zrt.train.gradients import Gradients
from zrt.train.planning import PlannedJob
from zrt.train.unplanned import UnplannedTransfers
from zrt.train.weights import Weight


class MicroBatches:
    """It also gathers the weights that stay unsharded for a whole micro-batch. See [Note: persistent weights]."""

    def __init__(
        self,
        planned: PlannedJob,
        executor: Executor,
        weights: Sequence[Weight],
        gradients: Gradients,
        transfers: UnplannedTransfers,
        finish_step: Callable[[], None],
    ) -> None:
        """`finish_step` is called when the user's code reads a gradient in the middle of a step."""
        self.index = 0
        """The number, within its step, of the micro-batch that is open or that comes next."""
        self.is_open = False
        self.steps = 0
        self._executor, self._weights, self._gradients, self._transfers = executor, weights, gradients, transfers
        self._finish_step = finish_step
        self._before: dict[int, torch.Tensor] = {}
        self.adopt(planned)

    def adopt(self, planned: PlannedJob) -> None:
        """Call this between steps, once the executor has the plan."""
        self.planned = planned
        parameters = planned.graph.parameters
        self.persistent_gradients = [
            i for i in planned.persistent if parameters[i].trainable and parameters[i].gradient is None
        ]
        """The persistent weights that the plan does not reduce."""
        self._reduced = [i for i, parameter in enumerate(parameters) if parameter.gradient is not None]
        self._reduced += self.persistent_gradients
        self._executor.before_last_reduce = (
            (lambda: None) if self.persistent_gradients else self._gradients.declare_unused
        )

    @property
    def in_step(self) -> bool:
        return self.is_open or self.index > 0

    @property
    def is_last(self) -> bool:
        return self.index == self.planned.plan.accumulate - 1

    def begin(self) -> None:
        if not self.index:
            self._transfers.cast_payloads()
        self._executor.begin(self.index)
        self.is_open = True
        for index in self.planned.persistent:
            self._transfers.gather(index)
        self._before = {index: self._weights[index].memory.tensor.clone() for index in self.planned.written}

    def begin_backward(self) -> None:
        self._gradients.open(self._reduced)

    def pause(self) -> None:
        """Call this when the user's code takes over in the middle of a step."""
        self._gradients.hide(self._finish_step)

    def end(self) -> None:
        """Run the rest of the open micro-batch."""
        self.begin_backward()
        if self.persistent_gradients:
            self._executor.advance(self._executor.hook_order.end)
            if self.is_last:
                self._gradients.declare_unused()
            for index in self.persistent_gradients:
                self._transfers.reduce(index, is_last=self.is_last)
        self._executor.end()
        self._close()
        self.index = (self.index + 1) % self.planned.plan.accumulate
        if self.index:
            self.pause()
        else:
            self.steps += 1
            if self.steps == 1:
                self.empty_cache()

    def end_forward(self) -> None:
        """Leave a step's first micro-batch after its forward, which has reduced nothing."""
        self._executor.advance(self._executor.hook_order.forward_end)
        self._close()
        self._executor.end_evaluation()

    def finish(self) -> None:
        """End the step here, however few of its micro-batches have run."""
        with torch.inference_mode(False), torch.no_grad():
            if self.is_open:
                self.end()
            while self.index:
                # Middle micro-batches share a program, so one of them leads to the last as well as all would.
                self.index = max(self.index, self.planned.plan.accumulate - 2)
                self.begin()
                self.end()

    def leave(self) -> None:
        """Like `finish`, with less traffic if no backward has begun. Every rank must be leaving from the same pass."""
        in_backward = self._executor.has_passed(self._executor.hook_order.forward_end + 1) or self._gradients.is_open
        # Only the backward's entries bring offloaded activations back.
        if self.is_open and not self.index and not in_backward and not self.planned.plan.offload_groups:
            self.end_forward()
        else:
            self.finish()

    def empty_cache(self) -> None:
        if self.planned.plan.empties_cache and self.planned.device.type == "cuda":
            torch.cuda.empty_cache()

    def _close(self) -> None:
        self.is_open = False
        while self._before:
            self._transfers.write_back(*self._before.popitem())
        for index in self.planned.persistent:
            self._weights[index].memory.reshard()
