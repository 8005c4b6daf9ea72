import pytest
from small_models import make_model, save_model

from evomerge.checkpoints.family import family_of
from evomerge.checkpoints.layout import layout_of, precedes_layers
from evomerge.checkpoints.loader import ModelLoader


@pytest.mark.parametrize(
    ("kind", "stack", "after"),
    [
        ("llama", "model.layers", ("model.norm", "lm_head")),
        ("gpt2", "transformer.h", ("transformer.ln_f", "lm_head")),
        ("bert", "bert.encoder.layer", ("cls.",)),
        ("wav2vec2", "wav2vec2.encoder.layers", ("lm_head",)),
    ],
)
def test_the_layers_of_an_ordinary_model_are_found_with_what_lies_on_each_side(tmp_path, kind, stack, after):
    model = ModelLoader()(str(save_model(tmp_path, kind)))
    layout = layout_of(model.names, model.family)
    assert layout.depths == {stack: 3}
    for name, place in layout.places.items():
        if place.stack:
            assert place.in_layer(place.layer) == name
        else:
            assert precedes_layers(name, model) != name.startswith(after), name


def test_a_sequential_is_no_stack_but_a_repeated_block_of_any_name_is():
    names = [
        *(f"encoder.embed.conv.{n}.weight" for n in (0, 2)),
        *(f"encoder.encoders.{n}.feed_forward.{m}.weight" for n in range(4) for m in (0, 1)),
        "decoder.embed.0.weight",
        *(f"decoder.decoders.{n}.self_attn.linear_q.weight" for n in range(2)),
        *(f"classifier.{n}.weight" for n in range(3)),
        *(f"tower.0.stages.{n}.mixer.weight" for n in range(5)),
    ]
    assert layout_of(names, family_of()).depths == {"encoder.encoders": 4, "decoder.decoders": 2, "tower.0.stages": 5}


def test_the_head_is_the_ctc_module_only_in_a_model_that_hears():
    places = layout_of(make_model("wav2vec2").state_dict(), family_of()).places
    assert {name for name, place in places.items() if "encoder" not in place.modules} == {
        "lm_head.weight",
        "lm_head.bias",
    }
    assert places["lm_head.bias"].modules == ("ctc",)
    assert layout_of(make_model("llama").state_dict(), family_of()).places["lm_head.weight"].modules == ()
