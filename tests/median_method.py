"""The plug-in of `docs/reference/methods.md`."""

import torch

from evomerge import MergeStrategy, Parameter, SearchRange


class Median(MergeStrategy):
    name = "median"
    summary = "The base plus the median of the task vectors."
    base_role = "origin"
    parameters = (Parameter("lambda", "scale of the merged task vector", 1.0, search=SearchRange(0.5, 1, 2)),)

    def merge(self, parents, settings):
        scale = settings.shared["lambda"]
        return parents.map(lambda chunk: chunk.base + torch.stack(chunk.taus).median(dim=0).values * scale)
