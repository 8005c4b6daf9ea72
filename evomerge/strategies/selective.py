"""Methods that decide, entry by entry, which changes to take."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from evomerge.strategies.parameters import LAMBDA, Parameter, SearchRange
from evomerge.strategies.parents import Chunk, Parents
from evomerge.strategies.spherical import along
from evomerge.strategies.strategy import MergeStrategy, Settings
from evomerge.strategies.task_vectors import INT8_MASK, elect
from evomerge.tensors.selection import EVERYTHING, Receiver, cut_largest, ranked

_SCALE = replace(LAMBDA, search=SearchRange(0.5, 1, 2))
_ACTIVE = Parameter(
    "epsilon", "a smaller change counts as none", 1e-5, False, (0, math.inf), SearchRange(1e-6, 1e-5, 1e-3, log=True)
)


class Sce(MergeStrategy):
    """Wan et al. (FuseChat), arXiv 2408.07990: select, calculate, erase."""

    name = "sce"
    summary = "Keep the entries on which the models differ most, weight each model by its energy, and elect signs."
    base_role = "origin"
    parameters = (
        Parameter("select_topk", "share of entries kept, by variance", 1.0, False, (0, 1), SearchRange(0.05, 0.5, 1)),
        Parameter("floor", "with less mean energy, all models count alike", 1e-6, False, (0, 1), in_search=0.0),
        _SCALE,
        INT8_MASK,
    )

    def merge(self, parents: Parents, settings: Settings) -> Tensor:
        count, share, engine = len(parents), settings.shared["select_topk"], parents.engine

        def variance(chunk: Chunk) -> Tensor:
            shifted = [tau - chunk.taus[0] for tau in chunk.taus]  # So that equal values give exactly zero.
            mean = sum(shifted[1:], shifted[0]) / count
            return engine.weighted_sum(((value - mean).square() for value in shifted), [1 / count] * count)

        cut = EVERYTHING
        if share < 1:
            variances = parents.remember("variances", lambda: parents.map(variance))
            cut = cut_largest(variances, int(share * variances.count_nonzero()))  # In float32, as mergekit counts.

        def selected(chunk: Chunk) -> list[Tensor]:
            if share >= 1:
                return chunk.taus
            mask = cut.keeps(variances[chunk.rows], chunk.start)
            return [tau * mask for tau in chunk.taus]

        def energy(chunk: Chunk) -> Tensor:
            return torch.stack([part.square().sum(dtype=torch.float64) for part in selected(chunk)])

        q = parents.total(energy) / parents.shape.numel()
        eta = (q / q.sum()).tolist() if q.sum() > 0 and q.sum() >= settings.shared["floor"] else [1 / count] * count

        def erase(chunk: Chunk) -> Tensor:
            agrees = elect(parts := selected(chunk))
            delta = engine.weighted_sum((part * mask for part, mask in zip(parts, agrees, strict=True)), eta)
            return chunk.base + delta / engine.weighted_sum(agrees, eta).clamp(min=1e-6) * settings.shared["lambda"]

        return parents.map(erase)


class NearSwap(MergeStrategy):
    name = "nearswap"
    summary = "Take one model's changes, each cut down to at most t."
    base_role = "origin"
    model_count = 1
    parameters = (Parameter("t", "the largest change", search=SearchRange(1e-4, 3e-3, 0.1, log=True)),)

    def merge(self, parents: Parents, settings: Settings) -> Tensor:
        def swap(chunk: Chunk) -> Tensor:
            tau = chunk.tau(0)
            return chunk.base + tau * (settings.shared["t"] / tau.abs().clamp(min=1e-6)).clamp(0, 1)

        return parents.map(swap)


class ArceeFusion(MergeStrategy):
    name = "arcee_fusion"
    summary = "Take one model's entries where their importance is an outlier, and the base's elsewhere."
    base_role = "origin"
    model_count = 1
    parameters = (Parameter("spread", "interquartile ranges above the median", 1.5, search=SearchRange(0, 1.5, 3)),)

    def merge(self, parents: Parents, settings: Settings) -> Tensor:
        def importance(chunk: Chunk) -> Tensor:
            p, q = (part.double().softmax(-1) + 1e-8 for part in (chunk.model(0), chunk.base))
            return chunk.tau(0).abs() * along(p, (p / q).log(), -1)

        def quartiles() -> list[float]:
            def stream(add: Receiver) -> None:
                parents.visit(lambda chunk: add([scores[chunk.rows]]))

            ranks = [int(share * (scores.numel() - 1)) for share in (0.25, 0.5, 0.75)]
            return ranked(stream, [ranks], lambda _, compute: compute())[0]

        scores = parents.remember("importance", lambda: parents.map(importance, torch.float32))
        low, median, high = parents.remember("quartiles of importance", quartiles)
        threshold = median + settings.shared["spread"] * (high - low)
        return parents.map(lambda chunk: torch.where(scores[chunk.rows] >= threshold, chunk.model(0), chunk.base))


class Ram(MergeStrategy):
    """Reinforced agent merging, arXiv 2601.13572."""

    name = "ram"
    summary = "For each entry, the mean change of the models that changed it."
    base_role = "origin"
    parameters: tuple[Parameter, ...] = (_ACTIVE, _SCALE)

    def boosts(self, parents: Parents, settings: Settings) -> list[float]:
        """For each model, the factor of the entries that it alone has changed."""
        return [1.0] * len(parents)

    def merge(self, parents: Parents, settings: Settings) -> Tensor:
        boosts = self.boosts(parents, settings)

        def mean_of_active(chunk: Chunk) -> Tensor:
            active, count = _active(chunk, settings)
            changes = [tau * mask for tau, mask in zip(chunk.taus, active, strict=True)]
            shared, lone = (
                sum(changes[1:], changes[0]) / count.clamp(min=1),
                parents.engine.weighted_sum(changes, boosts),
            )
            return chunk.base + torch.where(count == 1, lone, shared) * settings.shared["lambda"]

        return parents.map(mean_of_active)


class RamPlus(Ram):
    name = "ramplus_tl"
    aliases = ("ram+",)
    summary = "RAM, with the entries that one model alone has changed scaled up."
    parameters = (
        _ACTIVE,
        Parameter("r", "strength of the scaling", 0.1, False, (0, math.inf), SearchRange(0, 0.1, 1)),
        Parameter(
            "alpha", "cap on the ratio of shared to lone entries", 0.2, False, (0, math.inf), SearchRange(0, 0.2, 1)
        ),
        _SCALE,
    )

    def boosts(self, parents: Parents, settings: Settings) -> list[float]:
        def counts(chunk: Chunk) -> Tensor:
            active, count = _active(chunk, settings)
            return torch.stack([(mask * kind).count_nonzero() for mask in active for kind in (count > 1, count == 1)])

        epsilon, r, alpha = (settings.shared[name] for name in ("epsilon", "r", "alpha"))
        found = parents.remember(("shared and lone", epsilon), lambda: parents.total(counts)).view(-1, 2).tolist()
        return [1 + r * min(shared / max(lone, 1), alpha) for shared, lone in found]


def _active(chunk: Chunk, settings: Settings) -> tuple[list[Tensor], Tensor]:
    """For each model, 1 where it has changed an entry; and their sum."""
    active = [(tau.abs() > settings.shared["epsilon"]).to(tau.dtype) for tau in chunk.taus]
    return active, sum(active[1:], active[0])
