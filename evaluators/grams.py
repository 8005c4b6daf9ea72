"""Gathering the Gram matrices of what a model's linear layers receive."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from evomerge.calibration.protocols import Grams
from evomerge.checkpoints.spellings import standard
from evomerge.tensors.products import cross_product

Rows = Callable[[str, Tensor], Tensor]
"""Given a weight's name and its input as (rows, in), the rows that count. One input must get one answer."""


class GramRecorder:
    """Layers that are handed the very same tensors, as query, key and value are, share a matrix and its cost."""

    def __init__(self, model: nn.Module, chosen: Callable[[str], bool] = lambda _: True) -> None:
        """`chosen` gets the name of each linear layer's weight."""
        names = standard(model.state_dict(keep_vars=True))
        layers = ((names.get(f"{own}.weight"), module) for own, module in model.named_modules())
        self._layers = {name: one for name, one in layers if name and isinstance(one, nn.Linear) and chosen(name)}
        self._sums: dict[str, Tensor] = {}
        self._heard: dict[str, list[int]] = defaultdict(list)
        """The serial numbers of each layer's inputs."""

        self._serials = count()

    @contextmanager
    def listening(self, rows: Rows = lambda _, x: x) -> Iterator[None]:
        """To passes through the model. Every row counts by default, so pass one clip at a time, without padding."""
        products = WeakIdKeyDictionary()
        with ExitStack() as hooks:
            for name, layer in self._layers.items():
                hooks.enter_context(layer.register_forward_pre_hook(partial(self._record, name, rows, products)))
            yield

    @property
    def grams(self) -> Grams:
        """Of the layers that were called."""
        sharing = defaultdict(list)
        for name in self._layers:
            if name in self._sums:
                sharing[tuple(self._heard[name])].append(name)
        return {tuple(names): self._sums[names[0]] for names in sharing.values()}

    def _record(self, name: str, rows: Rows, products: WeakIdKeyDictionary, _: object, inputs: tuple[Tensor]) -> None:
        if (given := inputs[0]) not in products:
            x = rows(name, given.reshape(-1, given.shape[-1]))
            products[given] = next(self._serials), cross_product(x, x)
        serial, product = products[given]
        self._heard[name].append(serial)
        self._sums[name] = self._sums[name].add_(product) if name in self._sums else product.clone()
