"""Recipes become checkpoints. The search and `evomerge merge` both build through here."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache, partial, reduce
from pathlib import Path

import torch

from evomerge.calibration.corrections import Corrections
from evomerge.calibration.statistics import Statistics
from evomerge.checkpoints.checkpoint import Checkpoint, TensorInfo
from evomerge.checkpoints.ctc import has_head
from evomerge.checkpoints.families.generic import BATCH_NORM_STATISTICS
from evomerge.checkpoints.layout import layout_of
from evomerge.checkpoints.prompts import agreed_prompt
from evomerge.checkpoints.vocabulary import has_tokenizer
from evomerge.checkpoints.weight_norms import Multiplied, factor_pairs
from evomerge.errors import InputError
from evomerge.merging.adapted import AdaptedMerge, Weighting
from evomerge.merging.alignment.conforming import conformed, free_keys
from evomerge.merging.alignment.heads import HeadFitter
from evomerge.merging.alignment.layer_matching import LayerMatcher
from evomerge.merging.compatibility import ModelCompatibilityAnalyzer
from evomerge.merging.directions import check_directions
from evomerge.merging.merged import MergedCheckpoint, Step, TensorPlan
from evomerge.merging.splicing import Splice
from evomerge.recipes.blocks import Block
from evomerge.recipes.listing import with_base_listed
from evomerge.recipes.recipe import Recipe
from evomerge.tensors.engine import TensorEngine
from evomerge.tensors.memo import Memo

Resolver = Callable[[str], Checkpoint]


class MergeEngine:
    """Builds merges from recipes, and caches what they have in common."""

    def __init__(
        self,
        resolver: Resolver,
        statistics: Callable[[str], Statistics] | None = None,
        device: str = "cpu",
        memo_bytes: int = 0,
    ) -> None:
        """The resolvers turn a recipe's names for models, and for stored statistics, into the things themselves.

        `memo_bytes` is room for products of the parents, which pays only if many recipes are built from them.
        """
        self._resolve = resolver
        self._resolve_statistics = statistics
        self._device = device
        self._analyzer = ModelCompatibilityAnalyzer()
        self._matcher = LayerMatcher()
        self._heads = HeadFitter()
        self._statistics: dict[str, Statistics] = {}
        self._corrections = lru_cache(4)(lambda path, _: Corrections(path))
        self._memo = Memo(memo_bytes, device)

    def statistics(self, name: str) -> Statistics:
        assert self._resolve_statistics
        if name not in self._statistics:
            self._statistics[name] = self._resolve_statistics(name)
        return self._statistics[name]

    def build(self, recipe: Recipe) -> MergedCheckpoint:
        """Check and plan the whole merge. Each tensor is computed when it is read.

        A refit is checked, but has an effect only once it names its `corrections`.
        """
        if not recipe.adapter:
            return self._planned(recipe, MergedCheckpoint)
        # An adapter holds the change as it is. Rounding the weights would add noise of full rank to it.
        fitted = (recipe.refitted_at or recipe.plain()) if recipe.refit else None
        exact = {"dtype": None, "out_dtype": "float32", "refitted_at": fitted, "adapter": None}
        listed = recipe.weighting()
        own = (block for merge in (recipe, recipe.refitted_at) if merge for block in merge.blocks().values())
        weighting = Weighting([listed] if listed else own, self.statistics)
        adapted = partial(AdaptedMerge, self._resolve(str(recipe.base_model)), recipe.adapter.rank, weighting)
        return self._planned(recipe.model_copy(update=exact), adapted)

    def _planned(self, recipe: Recipe, kind: Callable[..., MergedCheckpoint]) -> MergedCheckpoint:
        recipe = with_base_listed(recipe, self._resolve)
        blocks = recipe.blocks()
        named = [name for block in blocks.values() for name in block.sources]
        if recipe.vocabulary:
            named += recipe.vocabulary.models(recipe.base_model)
        teachers = [self._resolve(teacher.model) for teacher in recipe.refit.teachers] if recipe.refit else []
        models = {name: self._resolve(name) for name in (recipe.reference_model(), *named)}
        originals = list(models.values())
        models = self._heads.fit(recipe, blocks, models, self._resolve)
        inputs = list(dict.fromkeys(models.values()))
        fingerprints = [teacher.fingerprint for teacher in teachers]
        views = dict(zip(originals, models.values(), strict=True))
        teachers = [views.get(teacher, teacher) for teacher in teachers]
        if recipe.vocabulary and not has_head(inputs[0]) and any(any(one.calibrations) for one in blocks.values()):
            raise InputError("calibration needs models of one shape, so it cannot go with `tokenizer_source`.")
        if not recipe.reference and not recipe.vocabulary:
            _check_tokenizer_is_kept(inputs[0], originals)
        fitted = self.build(recipe.refitted_at) if recipe.refitted_at else None
        used = list(dict.fromkeys([*inputs, *teachers, *(fitted.inputs if fitted else ())]))
        self._analyzer.check_descriptions(
            inputs[0], dict.fromkeys(used, frozenset()) | free_keys(recipe, blocks, models)
        )
        splice = Splice(recipe, blocks, conformed(recipe, blocks, models), self._matcher)
        reference = splice.reference
        self._analyzer.check_tensors(reference, [*splice.inputs, *teachers])

        # A tie that every input has is merged once; one that some input has broken is merged as two tensors.
        ties = {
            second: first for second, first in reference.ties.items() if all(second in m.ties for m in splice.inputs)
        }
        names = sorted((reference.tensors.keys() | reference.ties.keys()) - ties.keys())
        shapes = {name: reference.info(name).shape for name in names}
        for block in blocks.values():
            files = [self.statistics(str(given.statistics)) for given in block.calibrations if given]
            for file in dict.fromkeys(files):
                file.check_shapes(shapes)
            check_directions(block, files, self._resolve)
        plans = {name: self._plan(name, recipe, splice) for name in names}
        for v, g in factor_pairs(reference).items():
            if plans[v].step and plans[g].step:
                plans[v] = replace(plans[v], sources=tuple(Multiplied(one, v, g) for one in plans[v].sources))
                plans[v], plans[g] = (replace(plans[name], factors=(v, g)) for name in (v, g))
        described = self._prompted(reference, recipe, blocks.values())
        tensors = TensorEngine(self._device, format=recipe.format)
        planned = partial(kind, described, used, plans, ties, tensors, self._memo, teachers)
        if not recipe.refit:
            return planned()
        key = recipe.refit.key((fitted or planned()).fingerprint, fingerprints)
        if not recipe.refit.corrections:
            return planned(key)
        path = Path(recipe.refit.corrections)
        corrections = self._corrections(path, path.exists() and path.stat().st_mtime_ns)  # So it is hashed only once.
        corrections.check(key, shapes)
        places = layout_of(names, reference.family).places
        shares = {}
        for name in corrections.tensors.keys() & plans.keys():
            share = recipe.refit.share_in(places[name].modules)
            if plans[name].step:
                shares[name] = share
            elif name.endswith(BATCH_NORM_STATISTICS) and splice.block_of(name)[0]:
                shares[name] = min(share, 1.0)  # Beyond what was measured, a variance could fall below zero.
        return planned(key, corrections, shares)

    def _prompted(self, reference: Checkpoint, recipe: Recipe, blocks: Iterable[Block]) -> Checkpoint:
        """A merge forces the language and task on which its parents agree. The base has a say only if it is alone."""
        names = dict.fromkeys(name for block in blocks for name in block.sources)
        parents = [name for name in names if name != recipe.base_model] or list(names)
        prompt = agreed_prompt(map(self._resolve, parents), self._resolve(recipe.reference_model()))
        return reference.family.prompted(reference, prompt, recipe.language)

    def _plan(self, name: str, recipe: Recipe, splice: Splice) -> TensorPlan:
        reference = splice.reference
        info = reference.info(name)
        if not info.dtype.is_floating_point:
            return TensorPlan(name, info, (reference,), None, None)
        # Only training aids may be missing. Where the base lacks one, each fine-tune has made up its own.
        holders = [model for model in splice.inputs if name in model.tensors or name in model.ties]
        info = TensorInfo(info.shape, _dtype(recipe.out_dtype or recipe.dtype) or _widest(holders, name))
        block, position = splice.block_of(name)
        if block is None or not reference.is_learnt(name) or len(holders) < len(splice.inputs):
            return TensorPlan(name, info, (reference,), _dtype(recipe.dtype), None)
        sources = splice.sources(block)
        if not block.models:
            return TensorPlan(name, info, sources, _dtype(recipe.dtype), None)
        files = (self.statistics(str(given.statistics)) if given else None for given in block.calibrations)
        statistics = tuple(file if file and name in file else None for file in files)
        if any(file and file.holds_directions for file in statistics):
            # They were solved from the models as stored, which a head whose letters are reordered is not.
            pairs = zip(sources, map(self._resolve, block.sources), strict=True)
            if any(name not in own.tensors or own.identity(name) != one.identity(name) for one, own in pairs):
                statistics = (None,) * len(statistics)
        settings = block.settings(name, position, recipe.seed, splice.own_names(block, name))
        step = Step(block.strategy, settings, block.base is not None, statistics, id(block), recipe.format)
        return TensorPlan(name, info, sources, _dtype(recipe.dtype), step)


def _dtype(name: str | None) -> torch.dtype | None:
    return getattr(torch, name) if name else None


def _widest(inputs: Iterable[Checkpoint], name: str) -> torch.dtype:
    return reduce(torch.promote_types, (model.info(name).dtype for model in inputs))


def _check_tokenizer_is_kept(reference: Checkpoint, inputs: Sequence[Checkpoint]) -> None:
    """A trainer's checkpoint often has no tokenizer, and a folder made from it would load with an empty one."""
    if reference.folder and not has_tokenizer(reference):
        for model in inputs:
            if has_tokenizer(model):
                raise InputError(
                    f"{reference.label} has no tokenizer, so the merge would have none. Add `reference: {model.label}`."
                )
