"""Runs that a real `Seq2SeqTrainer` writes."""

import peft
import torch
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, WhisperForConditionalGeneration

from tiny import stock_processor

WERS = [0.5, 0.2, 0.3, 0.4]


def train(base, out, lora=False, targets=("fc1",), **options):
    """Four steps, each saved and given its WER. As in the usual scripts, the processor is saved once, above them."""
    model, wers = WhisperForConditionalGeneration.from_pretrained(base), iter(WERS)
    vars(model.generation_config).update(language="french", task="transcribe", max_length=8)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=list(targets)))
    rows = [{"input_features": torch.randn(80, 3000), "labels": torch.tensor([5, 6, 7])}]
    steps = {"max_steps": 4, "save_steps": 1, "eval_steps": 1, "eval_strategy": "steps", "learning_rate": 0.03}
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "label_names": ["labels"]}
    arguments = Seq2SeqTrainingArguments(out, save_only_model=True, **steps, **quiet, **options)
    data = {"train_dataset": rows, "eval_dataset": rows, "compute_metrics": lambda _: {"wer": next(wers)}}
    Seq2SeqTrainer(model, arguments, **data).train()
    stock_processor(base).save_pretrained(out)
    return out
