import pytest

from evomerge import InputError, Recipe
from evomerge.checkpoints.loader import ModelLoader
from evomerge.evaluation.evaluator import EvaluatorOptions, open_evaluator
from evomerge.strategies.interpolation import Linear
from evomerge.workers.worker import DISCARDED, Share, Transcribe, Worker, WorkerConfig
from tiny import Listener


def scaled(encoder, decoder=1):
    modules = {
        name: {"models": [{"model": "a", "parameters": {"weight": weight}}]}
        for name, weight in {"encoder": encoder, "decoder": decoder}.items()
    }
    return Recipe.parse({"merge_method": "linear", "parameters": {"normalize": False}, "modules": modules})


@pytest.fixture
def hear(family, study, monkeypatch):
    """Has a worker transcribe with a recipe. Its `scaled(3)` is a baseline."""
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    model, clips = ModelLoader()(str(family / "a")), Listener(family / "a", study.parent / "f-dev.jsonl", "fr", 2)
    evaluator = open_evaluator(model, EvaluatorOptions(max_new_tokens=2))
    worker = Worker(WorkerConfig({"a": model}, {}, evaluator, "cpu", [scaled(3)]), Share(1, 1, 2**20))
    return lambda recipe: worker.perform(Transcribe(recipe, clips.prepared[:1], [()], None)).transcripts


def test_a_broken_candidate_is_discarded_whatever_the_worker_held_before(hear):
    sound, reasons = hear(scaled(1)), set()
    for before in (scaled(1), scaled(3).model_copy(update={"seed": 7})):  # The baseline has the same odd encoder.
        assert hear(before)
        for _ in range(2):
            with pytest.raises(InputError, match=f"^{DISCARDED}: model.encoder.* is 3 times the size") as raised:
                hear(scaled(3, 1.1))
            reasons.add(str(raised.value))
    assert len(reasons) == 1
    assert hear(scaled(1)) == sound


def test_a_wrong_shape_is_not_broadcast_into_the_model(hear, monkeypatch):
    monkeypatch.setattr(Linear, "merge", lambda _, parents, *__: parents.stored[0][:1])
    with pytest.raises(InputError, match=f"^{DISCARDED}: linear gave the shape"):
        hear(scaled(1.1))
