"""The output's layers: which block makes each tensor, and from which layer of each of its models."""

from collections.abc import Mapping, Sequence

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.family import for_format
from evomerge.checkpoints.layout import Layout, Place, layout_of, modules_of, precedes_layers
from evomerge.checkpoints.views import Assembled
from evomerge.config.documents import describe_place
from evomerge.errors import InputError
from evomerge.merging.alignment.depths import restacked_config
from evomerge.merging.alignment.layer_matching import LayerMatcher, proportional
from evomerge.merging.alignment.widths import Blendable
from evomerge.merging.compatibility import OTHER_DEPTH
from evomerge.recipes.blocks import Block, BlockKey
from evomerge.recipes.recipe import Recipe

_Parts = dict[str, tuple[Checkpoint, str]]
_Numbers = dict[int, int]
"""For layers of the output, the layer of a model that each is made from."""


class Splice:
    """Shows every model under the output's layer numbers, so that a merge can go by tensor names alone."""

    def __init__(
        self, recipe: Recipe, blocks: Mapping[BlockKey, Block], models: Mapping[str, Checkpoint], matcher: LayerMatcher
    ) -> None:
        self._blocks = blocks
        self._models = models
        self._matcher = matcher
        self._matching = recipe.match_layers
        self._family = for_format(next(iter(models.values())).family, recipe.format)
        self._layouts = {model: layout_of(model.names, self._family) for model in models.values()}
        self._slices: dict[tuple[str, int], tuple[Block, float]] = {}
        self._numbers: dict[tuple[int, str], dict[str, _Numbers]] = {}

        self.reference = original = next(iter(models.values()))
        """Has the output's tensors and config, and supplies whatever is not merged."""

        _check_modules_exist(blocks, self._layouts[original], original)
        for module in dict.fromkeys(block.module for block in blocks.values() if block.layers):
            self._restack(original, [block for block in blocks.values() if block.module == module])
        self._layout = layout_of(self.reference.names, self._family)

        named = {name for block in blocks.values() for name in block.sources}
        is_plain = not recipe.reshaping and all(self._layouts[models[n]].depths == self._layout.depths for n in named)
        self._views: dict[int, list[Assembled]] = {}
        self._sources: dict[int, tuple[Checkpoint, ...]] = {}
        for block in blocks.values():
            if is_plain:
                self._sources[id(block)] = tuple(models[name] for name in block.sources)
                continue
            views = self._views[id(block)] = [self._view(block, name) for name in block.sources]
            donors = [views[:1], views[1:]] if block.base else [views]
            self._sources[id(block)] = tuple(Blendable(view, donors) if recipe.pad_widths else view for view in views)
        self.inputs = list(dict.fromkeys([self.reference, *(m for own in self._sources.values() for m in own)]))

    def block_of(self, name: str) -> tuple[Block | None, float]:
        """The block that merges a tensor, and its place on that block's gradients.

        As in mergekit, that is 0 to 1 through the layers, 1 for a lone layer, and 0 outside the layers.
        """
        place = self._layout.places[name]
        if place.stack is None:
            return block_outside_layers(self._blocks, name, place, self.reference), 0.0
        for module in (*place.modules, None):
            if module in self._blocks:
                return self._blocks[module], _position(place.layer, self._layout.depths[place.stack])
            if (module, 0) in self._blocks:
                return self._slices[place.stack, place.layer]
        return None, 0.0

    def sources(self, block: Block) -> tuple[Checkpoint, ...]:
        return self._sources[id(block)]

    def own_names(self, block: Block, name: str) -> list[str]:
        """What each of the block's models calls a tensor. Empty if no layer has moved."""
        return [view.parts[name][1] for view in self._views.get(id(block), [])[bool(block.base) :]]

    def _restack(self, original: Checkpoint, slices: Sequence[Block]) -> None:
        """Put the slices' layers in the place of one of the reference's stacks."""
        stack = _sliced_stack(slices[0], self._layouts[original], original)
        origins: list[tuple[Checkpoint, int]] = []
        parts = _parts(self.reference)
        places = layout_of(parts, self._family).places
        parts = {name: parts[name] for name, place in places.items() if place.stack != stack}
        for block in slices:
            for name, layers in block.layers.items():
                if layers.stop > (depth := self._layouts[self._models[name]].depths.get(stack, 0)):
                    raise InputError(
                        f"{describe_place(None, block.keys)}: the `layer_range` of {name} ends at {layers.stop}, but "
                        f"it has {depth} layers in {stack}. Shorten the range."
                    )
            first, span = next(iter(block.layers.items()))
            numbers = {
                name: dict(enumerate(self._match(self._models[first], span, name, layers, stack), len(origins)))
                for name, layers in block.layers.items()
            }
            self._numbers[id(block), stack] = numbers
            # A layer's buffers and statistics make sense only beside weights of that very layer.
            lead = next((name for name in block.sources if self._models[name] is original), block.sources[0])
            parts |= self._renumbered(self._models[lead], stack, numbers[lead])
            for offset, (new, old) in enumerate(numbers[lead].items()):
                self._slices[stack, new] = block, _position(offset, len(span))
                origins.append((self._models[lead], old))
        config = restacked_config(
            original, self.reference.config, stack, self._layouts[original].depths[stack], origins
        )
        companions = self._family.restacked_files(self.reference.companions(), modules_of(stack, self._family), origins)
        self.reference = Assembled(original, parts, config, companions)

    def _view(self, block: Block, name: str) -> Assembled:
        """Layers that the block does not merge are filled in from the reference, so they need not fit."""
        model, frame = self._models[name], _parts(self.reference)
        places = self._layouts[model].places
        parts: _Parts = {own: (model, own) for own, place in places.items() if place.stack not in self._layout.depths}
        merged = {place.stack for own, place in self._layout.places.items() if self.block_of(own)[0] is block}
        for stack, depth in self._layout.depths.items():
            if (id(block), stack) in self._numbers:
                numbers = self._numbers[id(block), stack][name]
            elif stack in merged and stack in self._layouts[model].depths:
                layers = range(self._layouts[model].depths[stack])
                numbers = dict(enumerate(self._match(self.reference, range(depth), name, layers, stack)))
            elif stack in merged:
                continue  # The comparison of tensors says what is missing.
            else:
                numbers = {}
            others = [own for own, p in self._layout.places.items() if p.stack == stack and p.layer not in numbers]
            parts |= {own: frame[own] for own in others} | self._renumbered(model, stack, numbers)
        return Assembled(model, parts)

    def _renumbered(self, model: Checkpoint, stack: str, numbers: _Numbers) -> _Parts:
        places = [(name, place) for name, place in self._layouts[model].places.items() if place.stack == stack]
        return {p.in_layer(new): (model, name) for new, old in numbers.items() for name, p in places if p.layer == old}

    def _match(self, target: Checkpoint, ours: range, name: str, theirs: range, stack: str) -> Sequence[int]:
        """One of the named model's layers `theirs` for each of the layers `ours` of `target`."""
        if len(ours) == len(theirs):
            return theirs
        if self._matching == "proportional":
            return [theirs[index] for index in proportional(len(ours), len(theirs))]
        if self._matching == "similarity":
            return [theirs[i] for i in self._matcher.most_similar(target, ours, self._models[name], theirs, stack)]
        raise InputError(f"{name} has {len(theirs)} layers in {stack}, but the output has {len(ours)}. {OTHER_DEPTH}")


def block_outside_layers(blocks: Mapping[BlockKey, Block], name: str, place: Place, model: Checkpoint) -> Block | None:
    """Tensors ahead of the layers belong to the first slice, and those after them to the last."""
    for module in (*place.modules, None):
        if own := [block for block in blocks.values() if block.module == module]:
            return own[0 if len(own) == 1 or precedes_layers(name, model) else -1]
    return None


def _parts(model: Checkpoint) -> _Parts:
    return dict(model.parts) if isinstance(model, Assembled) else {name: (model, name) for name in model.names}


def _position(layer: int, depth: int) -> float:
    return layer / (depth - 1) if depth > 1 else 1.0


def _sliced_stack(block: Block, layout: Layout, reference: Checkpoint) -> str:
    stacks = [stack for stack in layout.depths if block.module in (None, *modules_of(stack, reference.family))]
    if len(stacks) == 1:
        return stacks[0]
    remedy = "Put them under `modules`, in `encoder` or `decoder`." if stacks and not block.module else "Use `models`."
    raise InputError(
        f"{describe_place(None, block.keys[:-1])}: slices need one stack of layers, but {reference.label} has "
        f"{' and '.join(stacks) or 'none'}. {remedy}"
    )


def _check_modules_exist(blocks: Mapping[BlockKey, Block], layout: Layout, reference: Checkpoint) -> None:
    present = {module for place in layout.places.values() for module in place.modules}
    for module in (block.module for block in blocks.values()):
        if module and module not in present:
            choice = f"Its modules are: {', '.join(sorted(present))}." if present else "Merge it whole, with `models`."
            raise InputError(f"{reference.label} has no tensor in the module '{module}'. {choice}")
