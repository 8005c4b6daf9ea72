"""A model of which an adapter beside its weights is a part, as in some releases of Granite Speech."""

from functools import cached_property

from torch import Tensor

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.deltas.lora import LoraCheckpoint
from evomerge.checkpoints.folders import WEIGHT_NAMES
from evomerge.checkpoints.sources import Source
from evomerge.checkpoints.stored import StoredCheckpoint
from evomerge.checkpoints.views import View


def has_own_adapter(source: Source) -> bool:
    model = StoredCheckpoint(source)
    key = model.folder and model.family.own_adapter_key
    return bool(key and model.config.get(key) and any(map(source.fetch, WEIGHT_NAMES)))


class WithOwnAdapter(View):
    """The model with that adapter merged in, which its config then says."""

    def __init__(self, bare: Checkpoint, source: Source, in_place: bool) -> None:
        config = {**bare.config, str(bare.family.own_adapter_key): False}
        super().__init__(LoraCheckpoint(bare, source, in_place), config)
        self.bare = bare


class MakingWay(View):
    """Such a model as the base of another adapter. In PEFT, that one's factors take the place of the model's own."""

    def __init__(self, model: WithOwnAdapter, adapter: Source) -> None:
        super().__init__(model)
        self._bare = model.bare
        self._successor = LoraCheckpoint(model.bare, adapter)

    def read(self, name: str) -> Tensor:
        return self._holder(name).read(name)

    def identity(self, name: str) -> str:
        return self._holder(name).identity(name)

    def _holder(self, name: str) -> Checkpoint:
        return self._bare if name in self._replaced else self._origin

    @cached_property
    def _replaced(self) -> set[str]:
        return {name for name in self.names if self._successor.identity(name) != self._bare.identity(name)}
