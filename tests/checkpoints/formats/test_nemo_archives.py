import io
import pickle
import tarfile

import pytest
import torch
import yaml

import evomerge
from evomerge import InputError
from evomerge.checkpoints.loader import ModelLoader

TOKENIZER = f"{'0a' * 16}_tokenizer.model"
CONFIG = f"""\
sample_rate: 16000  # As in /home/alice/notes.txt
train_ds:
  manifest_filepath: [[/home/alice/train.json], [alice.json]]
  tarred_audio_filepaths: s3://alice/audio__OP_0..3_CL_.tar
  sample_rate: ${{sample_rate}}
  augmentor: {{noise: {{manifest_path: ~/alice/noise.json, prob: 0.5}}}}
tokenizer:
  dir: C:\\Users\\alice\\bpe
  model_path: nemo:{TOKENIZER}
preprocessor:
  dither: 1e-05
decoder:
  vocabulary: [a, /b, 'no']
"""


def tokenizer(*pieces):
    """A SentencePiece model, with its trainer's input."""

    def field(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    return b"".join(field(1, field(1, piece)) for piece in pieces) + field(2, field(1, b"/home/alice/text"))


def save_nemo(path, value, mode="w", changes=(), extra=None):
    shared, weights = torch.full((3, 2), value), io.BytesIO()
    torch.save({"decoder.embed.weight": shared, "joint.out.weight": shared, "steps": torch.tensor(7)}, weights)
    files = {"model_config.yaml": CONFIG.encode(), TOKENIZER: tokenizer(b"a", b"b")}
    files |= {"model_weights.ckpt": weights.getvalue(), **dict(changes)}
    with tarfile.open(path, mode) as archive:
        for name, content in files.items():
            if content is not None:
                member = tarfile.TarInfo(f"./{name}")
                member.size, member.uname, member.uid, member.mtime = len(content), "alice", 1234, 1e9
                archive.addfile(member, io.BytesIO(content))
        if extra:
            archive.addfile(extra)
    return path


def soup(out, *models, **options):
    recipe = {"merge_method": "linear", "parameters": {"weight": 1}, "models": [*map(str, models)]}
    return evomerge.merge(recipe, out, **options)


def members(path):
    with tarfile.open(path, "r:") as archive:
        assert {(member.uname, member.uid, member.mtime) for member in archive} == {("", 0, 0)}
        return {member.name.removeprefix("./"): archive.extractfile(member).read() for member in archive}


@pytest.fixture
def parents(tmp_path):
    return save_nemo(tmp_path / "a.nemo", 1.0, "w:gz"), save_nemo(tmp_path / "b.nemo", 2.0)


def test_plain_and_compressed_archives_merge_into_an_archive(parents, tmp_path):
    out = soup(tmp_path / "out.nemo", *parents)
    files = members(out)
    assert files.keys() == {"model_config.yaml", "model_weights.ckpt", TOKENIZER}
    state = torch.load(io.BytesIO(files["model_weights.ckpt"]))
    assert torch.equal(state["joint.out.weight"], torch.full((3, 2), 1.5))
    assert state["joint.out.weight"].data_ptr() == state["decoder.embed.weight"].data_ptr()
    for _ in range(2):
        assert (soup(tmp_path / "out", *parents, overwrite=True) / "model.nemo").read_bytes() == out.read_bytes()
    again = pickle.loads(pickle.dumps(ModelLoader()(str(tmp_path / "out"))))
    assert again.stored_as.tokens == ("a", "b") and again.read("steps") == 7


def test_an_archive_keeps_its_settings_and_nothing_of_its_owner(parents, tmp_path):
    out = soup(tmp_path / "out.nemo", *parents)
    assert b"alice" not in out.read_bytes() and tmp_path.name.encode() not in out.read_bytes()
    text = members(out)["model_config.yaml"]
    assert b"dither: 1e-05\n" in text
    assert yaml.safe_load(text) == yaml.safe_load(CONFIG) | {
        "train_ds": {
            **dict.fromkeys(("manifest_filepath", "tarred_audio_filepaths")),
            "sample_rate": "${sample_rate}",
            "augmentor": {"noise": {"manifest_path": None, "prob": 0.5}},
        },
        "tokenizer": {"dir": "tokenizer", "model_path": f"nemo:{TOKENIZER}"},
    }


def test_a_tokenizer_counts_by_its_pieces_whatever_its_file_is_called(parents, tmp_path):
    renamed = {TOKENIZER: None, f"{'1b' * 16}_tokenizer.model": tokenizer(b"a", b"b")}
    soup(tmp_path / "same", parents[0], save_nemo(tmp_path / "c.nemo", 2.0, changes=renamed))
    with pytest.raises(InputError, match="another vocabulary"):
        soup(tmp_path / "other", parents[0], save_nemo(tmp_path / "d.nemo", 2.0, changes={TOKENIZER: tokenizer(b"b")}))


def test_models_that_spell_with_different_characters_are_refused(tmp_path):
    for name in "ab":
        changes = {TOKENIZER: None, "model_config.yaml": f"labels: [' ', {name}]".encode()}
        save_nemo(tmp_path / f"{name}.nemo", 1.0, changes=changes)
    with pytest.raises(InputError, match="another vocabulary"):
        soup(tmp_path / "out", tmp_path / "a.nemo", tmp_path / "b.nemo")


def test_an_archive_is_written_only_from_a_reference_that_is_one(parents, tmp_path):
    bare = soup(tmp_path / "bare.pt", *parents)
    soup(tmp_path / "first.nemo", parents[0], bare)
    with pytest.raises(InputError, match=r"`reference` that is a \.nemo file"):
        soup(tmp_path / "second.nemo", bare, parents[0])


@pytest.mark.parametrize(
    ("name", "kind"),
    [("../x", tarfile.REGTYPE), ("/x", tarfile.REGTYPE), ("x", tarfile.SYMTYPE), ("x", tarfile.FIFOTYPE)],
)
def test_a_member_that_is_no_plain_file_of_the_archive_is_refused(tmp_path, name, kind):
    member = tarfile.TarInfo(name)
    member.type = kind
    with pytest.raises(InputError, match="not a plain file"):
        _ = ModelLoader()(str(save_nemo(tmp_path / "a.nemo", 1.0, extra=member))).tensors


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_weights.ckpt": None}, "no model_weights.ckpt"),
        ({"model_config.yaml": None}, "no model_config.yaml"),
        ({"model_config.yaml": b"a: ["}, "not valid YAML"),
        ({"mp_rank_00/model_weights.ckpt": b"x"}, "split for several GPUs"),
    ],
)
def test_an_archive_that_holds_no_whole_model_is_refused(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        _ = ModelLoader()(str(save_nemo(tmp_path / "a.nemo", 1.0, changes=changes))).tensors


def test_an_archive_that_is_cut_short_is_refused(parents):
    for path in parents:
        content = path.read_bytes().rstrip(b"\0")
        path.write_bytes(content[: len(content) * 3 // 4])
        with pytest.raises(InputError, match=path.name):
            _ = ModelLoader()(str(path)).tensors
