"""Parameter competition balancing."""

from dataclasses import replace

from torch import Tensor

from evomerge.strategies.parameters import LAMBDA, Parameter, SearchRange
from evomerge.strategies.parents import Chunk, Parents
from evomerge.strategies.strategy import MergeStrategy, Settings
from evomerge.strategies.task_vectors import WEIGHT, magnitudes


class Pcb(MergeStrategy):
    """Du et al., NeurIPS 2024, as their code has it. Every quantile is over one model's whole task vector."""

    name = "pcb"
    summary = "Score each entry by its size and by the other models' agreement, and average the best by their scores."
    base_role = "origin"
    whole_model = True
    parameters = (
        replace(WEIGHT, default=1.0, search=SearchRange(0.5, 1, 2)),
        Parameter("ratio", "share of entries kept", 0.1, False, (0, 1), SearchRange(0.02, 0.1, 0.5, log=True)),
        Parameter("clip", "share of magnitudes clipped at either end", 1e-4, limits=(0, 0.49)),
        Parameter("pairwise", "score agreement pair by pair, as the authors do for vision models", False),
        LAMBDA,
    )

    def merge(self, parents: Parents, settings: Settings) -> Tensor:
        count, size, engine = len(parents), parents.whole.size(), parents.engine
        ratio, kappa, pairwise = (settings.shared[name] for name in ("ratio", "clip", "pairwise"))
        lowest = int(size * kappa)
        ends = [lowest, max(lowest, int(size * (1 - kappa) - 1))]
        bounds = parents.whole.ranked("magnitudes", magnitudes, [ends] * count)

        def clipped(chunk: Chunk) -> list[Tensor]:
            return [tau.abs().clamp(*own) for tau, own in zip(chunk.taus, bounds, strict=True)]

        def scores(chunk: Chunk) -> list[Tensor]:
            taus = chunk.taus
            scaled = [(a - low) / (high - low or 1) for a, (low, high) in zip(clipped(chunk), bounds, strict=True)]
            if pairwise:
                signed = [a * tau.sign() for a, tau in zip(scaled, taus, strict=True)]
                agreement = [engine.weighted_sum(((y * z).tanh() for z in signed), [1] * count) for y in signed]
            else:
                total = sum(taus[1:], taus[0])
                agreement = [(tau * total).tanh() for tau in taus]
            # exp(N·a²) would overflow float32 past 88 models; a common factor cancels.
            shift = max(0, count - 60)
            return [((a.square() * count - shift).exp() * b).float() for a, b in zip(scaled, agreement, strict=True)]

        ranks = [min(int(size * (1 - ratio)), size - 1), size - 1]
        ranges = parents.whole.ranked(("pcb scores", kappa, pairwise), scores, [ranks] * count)

        def balance(chunk: Chunk) -> Tensor:
            pairs = zip(scores(chunk), ranges, strict=True)
            shares = [(score - least).clamp(min=0) / (most - least or 1) for score, (least, most) in pairs]
            parts = (s * a * tau.sign() for s, a, tau in zip(shares, clipped(chunk), chunk.taus, strict=True))
            delta = engine.weighted_sum(parts, settings.each("weight")) / sum(shares[1:], shares[0]).clamp(min=1e-12)
            return chunk.base + delta * settings.shared["lambda"]

        return parents.map(balance)
