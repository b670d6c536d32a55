"""The tensors that modules hold during a pass, and their place in autograd's graph.

    shards ── _Shards ── _Alias ── the model's ops
                            │
    unsharded leaf ─────────┘

Each *alias* shares an unsharded weight's memory. In the usual backward, its node hands the gradient to the unsharded
leaf, where the plan's reduce-scatters find it. The edges to the shards then carry nothing. They are there so that
autograd knows that the loss depends on the user's parameters. That is what makes `backward(inputs=...)`,
`torch.autograd.grad` and hooks on parameters work: for those, `_Shards` returns the reduced gradients.

These nodes save nothing, so they are made once and serve every step. Forward passes that await their backward at the
same time get separate sets of aliases. Autograd would otherwise keep all the unsharded gradients of one pass, to add
those of the other.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch.autograd.graph import get_gradient_edge

from zrt.torch_private.dispatch import FIRST_PRIORITY, LAST_PRIORITY, set_priority, will_run
from zrt.train.weights import Weight

_MOST_SETS = 8
"""Further passes share the last set, which is still right."""


class GradientReceiver(Protocol):
    def uses_leaves(self) -> bool:
        """Whether the running backward accumulates into the unsharded leaves."""

    def receive(self, parameter: int, gradient: torch.Tensor) -> None:
        """Take a gradient that does not go to the leaf."""

    def reduced_gradients(self, parameters: Sequence[int]) -> Sequence[torch.Tensor | None]:
        """What autograd should get for these shards. It asks when the rest of the backward has run."""


class AliasSet:
    def __init__(
        self, weights: Sequence[Weight], shards: torch.Tensor, receiver: GradientReceiver, first: bool
    ) -> None:
        """Only the `first` set has edges to the leaves, since a leaf waits for every node that has an edge to it."""
        self.tensors: list[torch.Tensor] = []
        for index, weight in enumerate(weights):
            alias = weight.new_alias()
            if weight.shard.requires_grad:
                leaf = weight.unsharded.requires_grad_() if first else None
                alias = _Alias.apply(leaf, shards, [alias], (receiver, index, first, weight.own_gradient))
                set_priority(alias.grad_fn, FIRST_PRIORITY)
            vars(alias).update(weight.tags)
            weight.memory.add_alias(alias)
            self.tensors.append(alias)


class Aliases:
    """The sets of aliases for one choice of frozen weights."""

    def __init__(self, weights: Sequence[Weight], receiver: GradientReceiver, device: torch.device) -> None:
        self._weights, self._receiver = weights, receiver
        self._sets: list[AliasSet] = []
        trainable = [index for index, weight in enumerate(weights) if weight.shard.requires_grad]
        for weight in weights:
            weight.memory.forget_aliases()
        with torch.inference_mode(False), torch.enable_grad():
            unwanted = torch.empty(0, device=device, requires_grad=True)
            shards = (weights[index].shard for index in trainable)
            self._shards = _Shards.apply(lambda: receiver.reduced_gradients(trainable), unwanted, *shards)
            self._unwanted = get_gradient_edge(unwanted).node
        set_priority(self._shards.grad_fn, LAST_PRIORITY)

    def set_besides(self, taken: Sequence[AliasSet]) -> AliasSet:
        """A set that none of the passes which still await a backward is using."""
        for aliases in self._sets:
            if aliases not in taken:
                return aliases
        if len(self._sets) < _MOST_SETS:
            with torch.inference_mode(False), torch.enable_grad():
                self._sets.append(AliasSet(self._weights, self._shards, self._receiver, not self._sets))
        return self._sets[-1]

    def is_wanted(self) -> bool:
        """Whether the running backward computes gradients of weights."""
        return will_run(self._shards.grad_fn)

    def has_chosen_inputs(self) -> bool:
        """Whether the running backward names shards as its inputs. It then skips a leaf that no caller can name."""
        return self.is_wanted() and not will_run(self._unwanted)


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, leaf: object, shards: object, alias: list[torch.Tensor], route: object) -> torch.Tensor:
        """The alias comes in a list, since autograd treats an input that is returned as a view."""
        context.set_materialize_grads(False)
        context.route = route
        return alias[0]

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        receiver, parameter, has_leaf, own_gradient = context.route
        gradient = None if gradient is None else own_gradient(gradient)
        if gradient is not None and not (receiver.uses_leaves() and has_leaf):
            receiver.receive(parameter, gradient)
            gradient = None
        return gradient, None, None, None


class _Shards(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gradients: Callable[[], object], unwanted: torch.Tensor, *shards: object) -> torch.Tensor:
        context.set_materialize_grads(False)
        context.gradients = gradients
        return torch.empty_like(unwanted)

    @staticmethod
    def backward(context: Any, _: None) -> tuple[torch.Tensor | None, ...]:
        return None, None, *context.gradients()
