"""Marks the weights that are all-gathered in float8. The *payload* is what is sent in place of the shard."""

from collections.abc import Callable

import torch

PAYLOAD_ATTRIBUTE = "_zeroplan_payload"
ONLY_IN_ITS_LAYER = (
    "Only its own linear layer can compute with a weight that is all-gathered in float8. Leave that layer out of "
    "torchao's conversion, or set enable_fsdp_float8_all_gather=False."
)

Unsharded = Callable[[torch.Tensor, torch.Tensor, torch.dtype], torch.Tensor]
"""Is given the gathered payloads, their scale and the dtype of the gradient. It returns the tensor that the layer
computes with, which shares their memory. It reads none of it, since the weight may be resharded."""


class Payload:
    def __init__(self, dtype: torch.dtype, unsharded: Unsharded) -> None:
        self.dtype, self.unsharded = dtype, unsharded
        self.scale = torch.ones((), device="cpu")
        """All of the weight's shards have this scale. Unsharded weights hold the tensor, so it is written in place."""

    def attach_to(self, weight: torch.Tensor) -> None:
        vars(weight)[PAYLOAD_ATTRIBUTE] = self


def payload_of(weight: torch.Tensor) -> Payload | None:
    payload: Payload | None = vars(weight).get(PAYLOAD_ATTRIBUTE)
    return payload
