"""A model's weights in their two forms, and the swap between them.

Outside a pass a module holds shards, which are DTensors on `Parameter.shard_dim`. During a pass it holds unsharded
tensors. Those always have the full shape and the compute dtype, but have memory only from a Wait to a Reshard. Of a
weight that tensor or expert parallelism has split, this rank's part is what is sharded and unsharded.
"""

import math
import weakref
from collections.abc import Container, Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from zcore.capture.payloads import PAYLOAD_ATTRIBUTE, payload_of
from zcore.capture.torch_private import PARAMETER_MARK, mark_as_parameter, split_like
from zcore.graph.ir import Parameter
from zcore.plan.instructions import Chunk
from zrt.distributed.group import Group
from zrt.distributed.model_meshes import ModelMeshes
from zrt.errors import StepError
from zrt.offload.host_storage import offload_now
from zrt.torch_private.dispatch import without_subclass_overrides
from zrt.torch_private.modules import child_table, parameter_table
from zrt.torch_private.tensors import awaited, hook_tables, local_of, locals_of, replace_data, version_of
from zrt.train.shards import Gathered, OutsideUse, set_watched
from zrt.train.unshard_reshard import UnshardedMemory

_BEFORE_SHARDING = "make such changes before zrt.shard, and afterwards change weights only in place"


class Weight:
    def __init__(
        self,
        parameter: Parameter,
        original: torch.Tensor,
        group: Group,
        meshes: ModelMeshes | None,
        device: torch.device,
        gathered: Gathered,
    ) -> None:
        self.parameter, ranks = parameter, group.shards.size
        self.shards = shards = group.shards_of(parameter)
        self.dtype: torch.dtype = getattr(torch, parameter.dtype)
        self.gathered_dtype: torch.dtype = getattr(torch, parameter.gathered_dtype)
        self.shard_dtype: torch.dtype = getattr(torch, parameter.shard_dtype)
        self.padded_numel = parameter.shard_numel(ranks)
        self.outer_slices = parameter.outer_slices(ranks)
        """How many outer slices are gathered separately. It is 1 unless the weight is sharded on dimension 1."""
        self.has_padded_slices = parameter.has_padded_slices(ranks)
        self.tags = {key: value for key, value in vars(original).items() if key != PARAMETER_MARK}
        """The attributes that the model has given the weight, such as `_no_weight_decay`."""
        self._device, self._dim = device, parameter.shard_dim(ranks)
        self._whole = torch.empty(original.shape, device="meta")
        self._placed = meshes.place(original, self._dim if parameter.shape else None) if meshes else None
        self._split = (
            split_like(torch.empty(parameter.shape, device="meta"), original) if type(original) is DTensor else None
        )

        self.payload = payload_of(original)
        if self.payload is not None:
            self.payload.scale = torch.ones((), device=device)
        self.memory = UnshardedMemory(parameter, ranks, device)
        self.unsharded = nn.Parameter(self._computed_with(self.memory.tensor), parameter.trainable)
        """The leaf whose `.grad` is the unsharded gradient."""

        self.own_rows: tuple[slice, ...] = ()
        """The index of this rank's part in the unsharded weight."""
        if parameter.shape:
            rows = -(-parameter.shape[self._dim] // shards.size)
            self.own_rows = (slice(None),) * self._dim + (slice(shards.rank * rows, (shards.rank + 1) * rows),)
        own = local_of(original).detach()[self.own_rows]
        self._local_shape = own.shape
        self.local_numel = math.prod(own.shape)
        self.local = self.new_local() if own.is_meta else self.new_local().copy_(own)
        """This rank's rows. The copy kernels' tables hold its address. For a meta weight it is filled afterwards."""
        self._cast_local = self.new_local(self.gathered_dtype) if self.payload else None
        self.shard = nn.Parameter(self._distributed(), parameter.trainable)
        for form in (self.unsharded, self.shard):
            vars(form).update(self.tags)
        vars(self.shard).pop(PAYLOAD_ATTRIBUTE, None)  # `torch.save` would pickle it with the parameter.
        before, after = hook_tables(original)
        for hook in before.values():
            self.shard.register_hook(hook)
        for hook in after.values():
            self.shard.register_post_accumulate_grad_hook(hook)
        self.outside = OutsideUse(self.shard, self.dtype, gathered)

    @property
    def sent(self) -> torch.Tensor:
        """What this rank's part of an all-gather is copied from."""
        return self.local if self._cast_local is None else self._cast_local

    def new_alias(self) -> torch.Tensor:
        """A tensor for a module to hold, which shares the unsharded weight's memory and nothing else."""
        alias = self.as_split(self._computed_with(self.memory.tensor.data))
        return mark_as_parameter(alias) if self.payload else alias

    def _computed_with(self, gathered: torch.Tensor) -> torch.Tensor:
        return self.payload.unsharded(gathered, self.payload.scale, self.dtype) if self.payload else gathered

    def as_split(self, unsharded: torch.Tensor) -> torch.Tensor:
        """What a module holds for this rank's unsharded part. For a split weight that is a DTensor, as it was."""
        return unsharded if self._split is None else mark_as_parameter(split_like(unsharded.detach(), self._split))

    def own_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        """This rank's part of a gradient. That of a replicated weight may first need a sum over the ranks."""
        if not isinstance(self._split, DTensor) or not isinstance(gradient, DTensor):
            return gradient
        return awaited(local_of(gradient.redistribute(placements=self._split.placements))).detach()

    def local_span(self, chunk: Chunk) -> tuple[int, int]:
        """The start and the length, within `local`, of a chunk that lies in one slice. Padding is left out."""
        outer, start = (
            divmod(chunk.start, self.padded_numel // self.outer_slices) if self.outer_slices > 1 else (0, chunk.start)
        )
        own = self.local_numel // self.outer_slices
        return outer * own + start, max(min(start + chunk.stop - chunk.start, own) - start, 0)

    def new_local(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """An unfilled tensor for this rank's rows. It takes the same memory on every rank."""
        if self.local_numel == self.padded_numel:
            return torch.empty(self._local_shape, dtype=dtype or self.shard_dtype, device=self._device)
        padded = torch.empty(self.padded_numel, dtype=dtype or self.shard_dtype, device=self._device)
        return padded.resize_(self._local_shape)

    def unfreeze(self, *, with_master: bool) -> None:
        """A master makes the shard float32, and every table that holds its address must then be compiled again."""
        self.parameter = replace(self.parameter, trainable=True)
        if with_master and self.shard_dtype is not torch.float32:
            self.parameter, self.shard_dtype = replace(self.parameter, shard_dtype="float32"), torch.float32
            with without_subclass_overrides(), torch.inference_mode(False), torch.no_grad():
                self.local = self.new_local().copy_(self.local)
                replace_data(self.shard, self._distributed())

    def _distributed(self) -> torch.Tensor:
        if self._placed is None:
            return self.local
        return DTensor.from_local(self.local, *self._placed, shape=self._whole.shape, stride=self._whole.stride())


class Weights:
    """Shards `model` in place. It keeps the modules' tables of parameters, but no module, so the model can be freed."""

    def __init__(
        self,
        model: nn.Module,
        parameters: Sequence[Parameter],
        group: Group,
        device: torch.device,
        on_host: Container[int],
    ) -> None:
        """`on_host` has the indices of the parameters whose shards live in host memory."""
        meshes = group.meshes
        if meshes is None and group.process_group is not None:
            meshes = ModelMeshes(DeviceMesh.from_group(group.process_group, device.type))
        self.all: list[Weight] = []
        self.rearrangements = 0
        self._gathered: Gathered = weakref.WeakValueDictionary()
        # Weights are sharded one at a time, so that each original is freed before the next shard is made.
        for parameter, slots in zip(parameters, _find_slots(model), strict=True):
            weight = Weight(parameter, model.get_parameter(parameter.name), group, meshes, device, self._gathered)
            if len(self.all) in on_host:
                offload_now(weight.local.untyped_storage())
            self.all.append(weight)
            for table, key in slots:
                table[key] = weight.shard
        self.shards = [weight.shard for weight in self.all]
        self._note_structure(model)
        self.use(self.shards)

    def use(self, tensors: Sequence[torch.Tensor]) -> None:
        """Put these in the modules: the shards, or one unsharded tensor for each weight."""
        for index, table, key in self._places:
            table[key] = tensors[index]
        if tensors is self.shards:
            self._gathered.clear()
            if DTensor in map(type, tensors):
                for shard in tensors:
                    set_watched(shard, True)

    def trainable(self) -> list[bool]:
        with without_subclass_overrides():
            return list(map(attrgetter("requires_grad"), self.shards))

    def versions(self) -> list[int]:
        """Each shard's version, as autograd counts it."""
        with without_subclass_overrides():
            return list(map(version_of, self.shards))

    def write_count(self) -> int:
        """A sum that grows with every write to a shard, those that autograd misses included."""
        unseen = sum(map(attrgetter("outside.writes"), self.all))
        return sum(self.versions()) + sum(map(version_of, locals_of(self.shards))) + unseen

    def check(self, model: nn.Module) -> None:
        """Refuse a model whose weights are no longer the shards, and follow modules that have been rearranged."""
        shards = self.shards
        pairs = zip(self.all, locals_of(shards), strict=True)
        moved = [weight for weight, local in pairs if local.data_ptr() != weight.local.data_ptr()]
        moved += [
            self.all[index]
            for index, table, key in self._places
            if (table[key] if type(table) is list else table.get(key)) is not shards[index]
        ]
        if moved:
            raise StepError(f"{moved[0].parameter.name} was replaced, moved or cast: {_BEFORE_SHARDING}")
        if self._entries() == self._structure:
            return
        found, own = dict(model.named_parameters()), set(map(id, self.shards))
        for name, tensor in found.items():
            if id(tensor) not in own:
                raise StepError(
                    f"{name} was added to the model or replaced after zrt.shard, so the ranks would each train their "
                    f"own: {_BEFORE_SHARDING}"
                )
        if list(map(id, found.values())) != list(map(id, self.shards)):
            raise StepError(f"weights were removed from the model or reordered after zrt.shard: {_BEFORE_SHARDING}")
        self._note_structure(model)
        self.rearrangements += 1

    def close(self) -> None:
        for weight in self.all:
            weight.outside.close()
            weight.memory.forget_aliases()

    def _note_structure(self, model: nn.Module) -> None:
        self._places = [(index, *slot) for index, slots in enumerate(_find_slots(model)) for slot in slots]
        self._tables = [table(module) for module in model.modules() for table in (parameter_table, child_table)]
        self._structure = self._entries()

    def _entries(self) -> list[int]:
        return list(map(id, chain.from_iterable(map(dict.values, self._tables))))


def _find_slots(model: nn.Module) -> list[list[tuple[Any, Any]]]:
    """For each parameter, every place that holds it: modules' tables, their other attributes, and lists and dicts."""
    slots: dict[int, list[tuple[Any, Any]]] = {id(weight): [] for weight in model.parameters()}
    for module in model.modules():
        for container, key in places_in(vars(module)):
            slots.get(id(container[key]), []).append((container, key))
    return list(slots.values())


def places_in(container: Any, depth: int = 3) -> Iterator[tuple[Any, Any]]:
    """Each container and key, within nested lists, tuples and dicts, at which there is a parameter."""
    for key, item in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(item, torch.Tensor):
            if isinstance(item, nn.Parameter):
                yield container, key
        elif isinstance(item, (list, tuple, dict)) and depth:
            yield from places_in(item, depth - 1)
