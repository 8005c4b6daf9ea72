"""Gathering the Gram matrices of what a model's linear layers receive."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from evomerge.calibration.layers import Chosen, as_rows, linear_layers, tapped
from evomerge.calibration.protocols import Grams
from evomerge.tensors.products import cross_product

Rows = Callable[[str, Tensor], Tensor]
"""Given a weight's name and its input as (rows, in), the rows that count. One input must get one answer."""


class GramRecorder:
    """Sums what the linear layers and pointwise convolutions of a model receive, for `SupportsStatistics.layer_inputs`.

    Layers that are handed the very same tensors, as query, key and value are, share a matrix and its cost.
    """

    def __init__(self, model: nn.Module, chosen: Chosen = lambda _: True) -> None:
        """`chosen` gets the name of each linear layer's weight, and says whether to record it."""
        self._layers = linear_layers(model, chosen)
        self._sums: dict[str, Tensor] = {}
        self._inputs: dict[str, list[int]] = defaultdict(list)
        """The serial numbers of each layer's inputs."""

        self._serials = count()

    @contextmanager
    def recording(self, rows: Rows = lambda _, x: x) -> Iterator[None]:
        """Run the model in this block. Every row counts by default, so pass one clip at a time, without padding."""
        products = WeakIdKeyDictionary()
        with ExitStack() as hooks:
            for name, layer in self._layers.items():
                hooks.enter_context(tapped(layer, partial(self._record, name, rows, products)))
            yield

    @property
    def grams(self) -> Grams:
        """Of the layers that were called."""
        sharing = defaultdict(list)
        for name in self._layers:
            if name in self._sums:
                sharing[tuple(self._inputs[name])].append(name)
        return {tuple(names): self._sums[names[0]] for names in sharing.values()}

    def _record(self, name: str, rows: Rows, products: WeakIdKeyDictionary, given: Tensor) -> None:
        if given not in products:
            x = rows(name, as_rows(self._layers[name], given))
            products[given] = next(self._serials), cross_product(x, x)
        serial, product = products[given]
        self._inputs[name].append(serial)
        self._sums[name] = self._sums[name].add_(product) if name in self._sums else product.clone()
