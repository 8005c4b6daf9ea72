"""The tutorial's commands and programs are taken from its page, and run on what a real trainer wrote."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import peft
import soundfile
import torch
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, WhisperForConditionalGeneration

from evomerge.config.documents import read_yaml
from tiny import ROOT, WHISPER, edit_json, save_whisper, stock_processor, stock_transcripts

PAGE = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
TOKENS = 10
CLIPS = 4


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def commands():
    lines = "".join(blocks("sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def rows(manifest):
    return [json.loads(line) for line in manifest.read_text().splitlines()]


def train(checkpoint, manifest, lora):
    """Replaces a checkpoint by one step of training from the base. Returns the trained model, without an adapter."""
    processor = stock_processor(WHISPER)
    row = rows(manifest)[0]
    audio, rate = soundfile.read(manifest.parent / row["audio_filepath"])
    features = processor.feature_extractor(audio, sampling_rate=rate, return_tensors="pt").input_features[0]
    labels = torch.tensor(processor.tokenizer(row["text"]).input_ids[:TOKENS])
    model = WhisperForConditionalGeneration.from_pretrained(WHISPER)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj", "fc1"]))
    arguments = Seq2SeqTrainingArguments(
        checkpoint.parent, max_steps=1, learning_rate=0.05, use_cpu=True, report_to="none", label_names=["labels"]
    )
    Seq2SeqTrainer(model, arguments, train_dataset=[{"input_features": features, "labels": labels}]).train()
    shutil.rmtree(checkpoint)
    (checkpoint.parent / "checkpoint-1").rename(checkpoint)
    return model.merge_and_unload() if lora else model


def shrink_the_models_and_data():
    """A small base takes the hub model's name, and each domain's references become its fine-tune's transcripts."""
    base = save_whisper(Path(WHISPER), max_target_positions=TOKENS)
    edit_json(base / "generation_config.json", max_length=TOKENS)
    for checkpoint in Path("exp").glob("*/checkpoint-*"):
        name = checkpoint.parent.name
        expert = shutil.copytree(base, Path("experts", name))
        train(checkpoint, Path("data", name, "dev.jsonl"), lora=name == "radio").save_pretrained(expert)
        for manifest in Path("data", name).glob("*.jsonl"):
            texts = stock_transcripts(expert, manifest, "en", None)[:CLIPS]
            spoken = [row | {"text": text} for row, text in zip(rows(manifest), texts, strict=False)]
            manifest.write_text("".join(json.dumps(row) + "\n" for row in spoken))


def test_the_tutorial_leads_from_trainer_folders_to_a_deployed_merge(cli, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lay_out_the_demo, deploy = blocks("python")
    exec(lay_out_the_demo, {})
    shrink_the_models_and_data()

    printed = {}
    for program, *arguments in commands():
        if program == "evomerge":
            status, printed[arguments[0]], errors = cli(*arguments)
            assert status == 0, errors
        else:
            subprocess.run([program, *arguments], check=True)
    assert list(printed) == ["init", "search", "evaluate", "merge"]

    Path("shown.yaml").write_text(blocks("yaml")[0])
    assert read_yaml(Path("shown.yaml")).items() <= read_yaml(Path("study.yaml")).items()
    assert printed["search"].startswith(("Ship: ", "Do not ship: ", "Too little data to tell: "))
    assert blocks("text")[0].splitlines()[-3:] == printed["search"].splitlines()[-3:]

    best = json.loads(Path("runs/study/summary.json").read_text())["best"]
    assert best["trial"] is not None
    scored = rows(Path("runs/study", best["test"]["utterances"]))
    [hypothesis] = [row["hypothesis"] for row in scored if (row["domain"], row["index"]) == ("radio", 0)]
    exec(deploy, {})
    assert capsys.readouterr().out.strip() == hypothesis.strip() != ""
