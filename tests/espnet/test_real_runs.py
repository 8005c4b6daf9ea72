"""Averages of runs that the real ESPnet and Lightning write. `make test-espnet` runs these."""

import logging

import pytest

pytest.importorskip("espnet2", reason="it needs the environment of `make test-espnet`")

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import evomerge
from experiments.espnet.recipe import train, write_tokens
from experiments.espnet.speech import write_set

SCORES = [0.5, 0.9, 0.2, 0.7]


class Scored(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def training_step(self, batch, _):
        return self.layer(batch).square().mean()

    def validation_step(self, *_):
        self.log("fit", SCORES[self.current_epoch])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_the_best_epochs_of_espnet_give_its_own_average(tmp_path, caplog):
    write_tokens(tmp_path)
    write_set(tmp_path / "data/train", "clean", 8)
    with caplog.at_level(logging.INFO):
        run = train(tmp_path, "asr", "asr", ("train", "train"), max_epoch=4, keep_nbest_models=[2, 4])
    (run / "train.log").write_text(caplog.text)  # As its recipes redirect it.
    evomerge.average(run, tmp_path / "best.pth", best=2)
    ours, theirs = (torch.load(file) for file in (tmp_path / "best.pth", run / "valid.loss.ave_2best.pth"))
    learnt = [name for name in theirs if name.endswith(("weight", "bias"))]
    assert learnt
    torch.testing.assert_close({name: ours[name] for name in learnt}, {name: theirs[name] for name in learnt})


def test_the_best_checkpoints_of_lightning_go_by_its_callback(tmp_path):
    saver = ModelCheckpoint(tmp_path / "run", "{epoch}", monitor="fit", mode="max", save_top_k=-1, save_last=True)
    quiet = {"logger": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}
    batches = torch.utils.data.DataLoader(torch.randn(4, 4), batch_size=4)
    lightning.Trainer(max_epochs=4, callbacks=[saver], accelerator="cpu", **quiet).fit(Scored(), batches, batches)
    evomerge.average(tmp_path / "run", tmp_path / "best.pt", best=2)
    second, fourth = (torch.load(tmp_path / "run" / f"epoch={n}.ckpt")["state_dict"]["layer.weight"] for n in (1, 3))
    torch.testing.assert_close(torch.load(tmp_path / "best.pt")["layer.weight"], (second + fourth) / 2)
