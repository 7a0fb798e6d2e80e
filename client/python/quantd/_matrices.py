"""The matrices of quantctl's plan, and where a model has them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from quantd._shards import ShardedModel
from quantd._sites import Feed, Site, expert_in


@dataclass(frozen=True)
class Matrix:
    """As Matrix in client/checkpoint/matrices.h."""

    layer: str
    tensor: str
    dtype: str
    n: int
    k: int
    expert: int
    first_row: int
    transposed: bool
    bits: int  # Of the codes that it is to have.

    def within(self, tensor: Any) -> Any:
        """A view of its [n, k] weights."""
        whole = tensor[self.expert] if tensor.ndim == 3 else tensor
        return (whole.T if self.transposed else whole)[self.first_row : self.first_row + self.n]

    def feed_in(self, sharded: ShardedModel, sites: Mapping[Feed, Site]) -> Feed | None:
        """None for a layer that transformers lacks, or keeps in a form that we do not know."""
        parameter = sharded.parameter_of.get(self.tensor, "")
        for feed in Feed(parameter), Feed(parameter, expert_in(self.layer)):
            if feed in sites and sites[feed].widths[feed] == self.k:
                return feed
        return None
