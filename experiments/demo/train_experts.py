"""Train one LoRA expert a domain on WORK/<domain>/train.jsonl, into OUT/experts/<domain>."""

import argparse
import json
from pathlib import Path

from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import save_file

from evomerge.speech.formats import read_data
from experiments.demo.domains import BASE_MODEL, DOMAINS
from experiments.demo.make_clips import MAX_SECONDS
from experiments.training import LORA, Training, train

STEPS = 40
LEARNING_RATE = 1.5e-3


def save(model: PeftModel, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # In float32 the three experts alone would take 6.5 MB of the 8 MB allowed for the demo.
    tensors = {name: tensor.half().contiguous() for name, tensor in get_peft_model_state_dict(model).items()}
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    config = model.peft_config["default"].to_dict() | LORA | {"inference_mode": True}
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--domains", nargs="+", choices=DOMAINS, default=list(DOMAINS))
    args = parser.parse_args()
    for name in args.domains:
        settings = Training(BASE_MODEL, STEPS, LEARNING_RATE, DOMAINS[name].seed, short_window=MAX_SECONDS)
        save(train(name, read_data(args.work / name / "train.jsonl"), settings), args.out / "experts" / name)


if __name__ == "__main__":
    main()
