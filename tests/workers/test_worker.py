import pytest

from evomerge import Recipe
from evomerge.checkpoints.loader import ModelLoader
from evomerge.errors import Discarded
from evomerge.evaluation.evaluator import EvaluatorOptions, open_evaluator
from evomerge.strategies.interpolation import Linear
from evomerge.workers.resources import Allocation
from evomerge.workers.tasks import Transcribe
from evomerge.workers.worker import Worker, WorkerConfig
from tiny import Listener


def scaled(encoder, decoder=1):
    modules = {
        name: {"models": [{"model": "a", "parameters": {"weight": weight}}]}
        for name, weight in {"encoder": encoder, "decoder": decoder}.items()
    }
    return Recipe.parse({"merge_method": "linear", "parameters": {"normalize": False}, "modules": modules})


@pytest.fixture
def transcribe(family, study):
    """Has a worker transcribe with a recipe. Its `scaled(3)` is a baseline."""
    model, clips = ModelLoader()(str(family / "a")), Listener(family / "a", study.parent / "f-dev.jsonl", "fr", 2)
    evaluator = open_evaluator(model, EvaluatorOptions(max_new_tokens=2))
    worker = Worker(WorkerConfig({"a": model}, {}, evaluator, "cpu", [scaled(3)]), Allocation(1, 1, 2**20))
    return lambda recipe: Transcribe(model="a", recipe=recipe, clips=clips.prepared[:1], drafts=[()], proxy=None).run(
        worker
    )


def test_a_broken_candidate_is_discarded_whatever_the_worker_held_before(transcribe):
    sound, reasons = transcribe(scaled(1)), set()
    for before in (scaled(1), scaled(3).model_copy(update={"seed": 7})):  # The baseline has the same odd encoder.
        assert transcribe(before)
        for _ in range(2):
            with pytest.raises(
                Discarded, match=r"^discarded before decoding: model.encoder.* is 3 times the size"
            ) as raised:
                transcribe(scaled(3, 1.1))
            reasons.add(str(raised.value))
    assert len(reasons) == 1
    assert transcribe(scaled(1)) == sound


def test_a_wrong_shape_is_not_broadcast_into_the_model(transcribe, monkeypatch):
    monkeypatch.setattr(Linear, "merge", lambda _, parents, *__: parents.stored[0][:1])
    with pytest.raises(Discarded, match=r"^discarded before decoding: linear gave the shape"):
        transcribe(scaled(1.1))
