import copy
import threading

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from evomerge import GramRecorder, InputError, trace_linear_layers
from evomerge.checkpoints.loader import ModelLoader

CLIPS = [torch.tensor([0, 1, 2]), torch.tensor([3, 4])]


def network(seed):
    """Its last layer is tied to its embedding."""
    torch.manual_seed(seed)
    layers = nn.Embedding(5, 4), nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 4, bias=False), nn.Linear(4, 5)
    layers[4].weight = layers[0].weight
    nn.init.normal_(layers[2].weight)
    return nn.Sequential(*layers).requires_grad_(False)


def forward(model, clip):
    return model(clip[None])


@pytest.fixture
def teacher(tmp_path):
    tensors = network(1).state_dict()
    del tensors["4.weight"]
    save_file(tensors, tmp_path / "teacher.safetensors")
    return ModelLoader()(str(tmp_path / "teacher.safetensors"))


@pytest.mark.parametrize("catch_up", [0.0, 0.6, 1.0])
def test_each_stop_sees_the_merge_as_corrected_so_far(catch_up, teacher):
    merge, corrections, tokens = network(0), {}, torch.cat(CLIPS)
    trace = trace_linear_layers(merge, forward, teacher, CLIPS, corrections, catch_up)
    torch.testing.assert_close(next(trace).inputs, merge[0](tokens))
    corrections["1.weight"] = torch.randn(6, 4).bfloat16()
    [last] = trace

    corrected, taught = copy.deepcopy(merge), network(1)
    corrected[1].weight += corrections["1.weight"]
    x = corrected[:3](tokens)
    torch.testing.assert_close(last.inputs, x)
    torch.testing.assert_close(last.errors, {"3.weight": taught[3](x.lerp(taught[:3](tokens), catch_up)) - merge[3](x)})
    assert torch.equal(merge(tokens), network(0)(tokens))


def test_statistics_leave_out_a_tied_layer_and_what_is_not_chosen():
    model = network(0)
    recorder = GramRecorder(model, lambda name: name != "3.weight")
    with recorder.recording():
        for clip in CLIPS:
            forward(model, clip)
    torch.testing.assert_close(recorder.grams, {("1.weight",): model[0].weight.T @ model[0].weight})


@pytest.mark.parametrize(
    ("model", "run", "error", "message"),
    [
        (network(0), lambda model, clip: model[: len(clip) + 1](clip), InputError, "3.weight and nothing"),
        (network(0), lambda model, clip: model(clip + 1), IndexError, "out of range"),
        (nn.Sequential(network(0)), forward, InputError, "has no 0.1.weight"),
    ],
)
def test_a_fault_is_raised_and_leaves_no_thread(model, run, error, message, teacher):
    before = set(threading.enumerate())
    with pytest.raises(error, match=message):
        list(trace_linear_layers(model, run, teacher, CLIPS, {}, 0.6))
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()
