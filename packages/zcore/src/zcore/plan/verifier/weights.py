"""Checks that a weight is all-gathered before it is read, and resharded before the optimizer changes its shard."""

from typing import NoReturn

from zcore.plan.instructions import Gather, Reshard
from zcore.plan.verifier.arena import ArenaRanges, Claim
from zcore.plan.verifier.context import Context
from zcore.plan.verifier.transfers import Transfers


class Weights:
    def __init__(self, context: Context, arena: ArenaRanges, transfers: Transfers) -> None:
        self._plan, self._parameters = context.plan, context.graph.parameters
        self._refuse, self._name = context.refuse, context.name
        self._arena, self._transfers = arena, transfers
        self.unsharded: set[int] = set() if self._plan.sharded else set(range(len(self._parameters)))
        self._gathering: set[int] = set()
        self._claims: dict[int, Claim] = {}
        self._second_copies: dict[int, Claim] = {}

    def snapshot(self) -> object:
        return set(self.unsharded), dict(self._claims), dict(self._second_copies)

    def gather(self, gather: Gather) -> None:
        if (gather.layout == "staged") != (gather.staging is not None) or (
            gather.offsets is not None
            and (gather.layout in ("copied", "flat") or len(gather.offsets) != len(gather.parameters))
        ):
            self._refuse("malformed", f"the offsets or staging of transfer {gather.transfer} do not suit its layout")
        members = [self._parameters[index] for index in gather.parameters]
        if len({each.ep for each in members}) > 1:
            self._refuse("malformed", f"transfer {gather.transfer} mixes experts with weights that other ranks shard")
        if gather.layout == "staged" and any(each.has_padded_slices(self._plan.ranks) for each in members):
            self._refuse("malformed", f"transfer {gather.transfer} stages a weight whose slices are padded")
        self._transfers.issue(gather)
        if gather.second_copies or gather.within_node:
            self._use_second_copies(gather)
        for place, index in enumerate(gather.parameters):
            if index in self.unsharded or index in self._gathering:
                self._refuse("gathered twice", f"{self._name(index)} is gathered again before it is resharded")
            self._gathering.add(index)
            if gather.offsets is not None:
                parameter, start = self._parameters[index], gather.offsets[place]
                stop = start + parameter.gathered_bytes(self._plan.ranks)
                if stop > self._plan.arena_bytes:  # A separate staging buffer may not hold a weight.
                    self._refuse("outside the arena", f"{parameter.name} ends at byte {stop:,}")
                self._claims[index] = self._arena.claim((start, stop), parameter.name, parameter.gathered_dtype)

    def _use_second_copies(self, gather: Gather) -> None:
        """A weight is gathered again only after its earlier gather has completed, so a copy that exists is full."""
        ranks, parts = self._plan.ranks, self._plan.node_ranks
        if gather.layout != "in-place" or len(gather.second_copies) != len(gather.parameters) or parts == 1:
            self._refuse("malformed", f"the second copies of transfer {gather.transfer} do not suit it")
        for index, start in zip(gather.parameters, gather.second_copies, strict=True):
            parameter, earlier = self._parameters[index], self._second_copies.get(index)
            stop = start + parameter.gathered_bytes(ranks) // parts
            if not parameter.may_have_second_copy(ranks) or stop > self._plan.arena_bytes:
                self._refuse("malformed", f"{parameter.name} cannot have a second copy at byte {start:,}")
            if not gather.within_node:
                self._second_copies[index] = self._arena.claim((start, stop), parameter.name, parameter.gathered_dtype)
            elif earlier is None or earlier.start != start:
                self._refuse("use without gather", f"{parameter.name} has no second copy at byte {start:,}")

    def complete(self, gather: Gather) -> None:
        self._gathering.difference_update(gather.parameters)
        self.unsharded.update(gather.parameters)

    def reshard(self, reshard: Reshard) -> None:
        for index in reshard.parameters:
            if index not in self.unsharded or not self._plan.sharded:
                fault = "freed in flight" if index in self._gathering else "reshard without gather"
                self._refuse(fault, f"{self._name(index)} is resharded, but no gather of it has completed")
            self.unsharded.remove(index)
            if claim := self._claims.pop(index, None):
                self._arena.unclaim(claim)

    def refuse_read(self, index: int) -> NoReturn:
        if index in self._gathering:
            self._refuse("use before wait", f"{self._name(index)} is read while its gather is in flight")
        self._refuse("use without gather", f"{self._name(index)} is read while it is sharded")

    def require_resharded(self) -> None:
        while self._second_copies:
            self._arena.unclaim(self._second_copies.popitem()[1])
        if self._plan.sharded and self.unsharded:
            name = self._name(min(self.unsharded))
            self._refuse("stale weight", f"{name} is still unsharded, and the update would make that copy stale")
