"""Training and decoding tiny models with ESPnet's own programs, in a folder laid out like one of its recipes."""

import os
import subprocess
import sys
import tempfile
import zipfile
from contextlib import chdir
from pathlib import Path
from typing import Any

import sentencepiece
import yaml

from evomerge_evaluators.espnet.toolkit import espnet_module
from experiments.espnet.speech import LONGEST, RATE, WORDS

_WIDTH = 48
_SYMBOLS = ["<na>", "<nolang>", "<eng>", "<fra>", "<asr>", "<st_eng>", "<notimestamps>", "<0.00>", "<2.00>"]
_LAYERS = {"attention_heads": 2, "linear_units": 2 * _WIDTH, "dropout_rate": 0.0, "positional_dropout_rate": 0.0}
_ENCODER = {**_LAYERS, "output_size": _WIDTH, "num_blocks": 2, "input_layer": "conv2d"}
_BRANCHES = {**_ENCODER, "cgmlp_linear_units": 2 * _WIDTH, "cgmlp_conv_kernel": 7, "use_ffn": True}
_DECODER = {"decoder": "transformer", "decoder_conf": {**_LAYERS, "num_blocks": 1}}
_WINDOW = {"fs": RATE, "speech_length": LONGEST, "speech_init_silence": 0}
_UNREPORTED = {"report_cer": False, "report_wer": False}

MODELS: dict[str, dict[str, Any]] = {
    "asr": {
        "encoder": "conformer",
        "encoder_conf": {**_ENCODER, "rel_pos_type": "latest", "use_cnn_module": True, "cnn_module_kernel": 7},
        **_DECODER,
        "model_conf": {"ctc_weight": 0.3, **_UNREPORTED},
    },
    "s2t": {
        "encoder": "e_branchformer",
        "encoder_conf": _BRANCHES,
        **_DECODER,
        "model_conf": {"ctc_weight": 0.3, **_UNREPORTED},
        "preprocessor": "s2t",
        "preprocessor_conf": {
            **_WINDOW,
            "time_apply_prob": 1.0,
            "notime_symbol": "<notimestamps>",
            "first_time_symbol": "<0.00>",
            "last_time_symbol": "<2.00>",
        },
    },
    "s2t_ctc": {
        "encoder": "e_branchformer_ctc",
        "encoder_conf": {
            **_BRANCHES,
            "input_layer": "conv2d8",
            "attention_layer_type": "selfattn",
            "pos_enc_layer_type": "abs_pos",
            "use_cross_attention": [False, True],
            "interctc_layer_idx": [1],
            "interctc_use_conditioning": True,
        },
        "promptencoder": "transformer",
        "promptencoder_conf": {**_LAYERS, "output_size": 16, "num_blocks": 1},
        "model": "espnet_ctc",
        "model_conf": {"interctc_weight": 0.3, "ctc_asr_only": [True, False], **_UNREPORTED},
        "preprocessor": "s2t_ctc",
        "preprocessor_conf": _WINDOW,
    },
}
"""By ESPnet's task: a conformer with a decoder, a model like OWSM, and one like OWSM-CTC."""

_RUN = {
    "token_type": "bpe",
    "bpemodel": "data/token_list/bpe.model",
    "optim": "adam",
    "batch_type": "unsorted",
    "batch_size": 16,
    "num_workers": 0,
    "num_att_plot": 0,
    "use_matplotlib": False,
    "use_tensorboard": False,
    "log_level": "WARNING",
    "best_model_criterion": [["valid", "loss", "min"]],
    "keep_nbest_models": 2,
}


def write_tokens(recipe: Path) -> None:
    folder = recipe / "data/token_list"
    folder.mkdir(parents=True)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(WORDS * 10),
        model_prefix=str(folder / "bpe"),
        model_type="bpe",
        vocab_size=60,
        hard_vocab_limit=False,
        user_defined_symbols=_SYMBOLS,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(str(folder / "bpe.model"))
    pieces = [model.id_to_piece(row) for row in range(3, len(model))]
    for task in MODELS:
        ends = ["<sos/eos>"] if task == "asr" else ["<sos>", "<eos>", "<sop>"]
        (folder / f"{task}.txt").write_text("\n".join(["<blank>", "<unk>", *pieces, *ends, ""]), encoding="utf-8")


def train(recipe: Path, task: str, name: str, sets: tuple[str, str], base: str | None = None, **settings: Any) -> Path:
    """Make exp/NAME from a train and a validation set. A base first collects the feature statistics."""
    config = {
        **_RUN,
        **MODELS[task],
        "token_list": f"data/token_list/{task}.txt",
        "frontend_conf": {"fs": "8k", "n_fft": 256, "hop_length": 80 if task == "s2t_ctc" else 160, "n_mels": 24},
    }
    texts = (
        {"text": "text"} if task == "asr" else {"text": f"text.{task}", "text_prev": "text.prev", "text_ctc": "text"}
    )
    for role, folder in zip(("train", "valid"), sets, strict=True):
        files = [[f"data/{folder}/wav.scp", "speech", "sound"]]
        files += [[f"data/{folder}/{file}", key, "text"] for key, file in texts.items()]
        config |= {f"{role}_data_path_and_name_and_type": files, f"{role}_shape_file": [f"data/{folder}/text"]}
    if base:
        config["init_param"] = [f"exp/{base}/valid.loss.ave.pth"]
    else:
        _run(recipe, task, f"{task}_stats", config, "--collect_stats", "true")
    config |= {"normalize": "global_mvn", "normalize_conf": {"stats_file": f"exp/{task}_stats/train/feats_stats.npz"}}
    return _run(recipe, task, name, config | settings)


def train_language_model(recipe: Path, task: str, data: str) -> Path:
    config = {**_RUN, "token_list": f"data/token_list/{task}.txt", "lm_conf": {"nlayers": 1, "unit": 8}, "max_epoch": 2}
    for role in ("train", "valid"):
        config[f"{role}_data_path_and_name_and_type"] = [[f"data/{data}/text", "text", "text"]]
        config[f"{role}_shape_file"] = [f"data/{data}/text"]
    return _run(recipe, "lm", f"{task}_lm", config)


def _run(recipe: Path, task: str, name: str, config: dict[str, Any], *flags: str) -> Path:
    (recipe / "conf").mkdir(exist_ok=True)
    (recipe / f"conf/{name}.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")
    trainer = getattr(espnet_module(f"tasks.{task}"), {"asr": "ASRTask", "lm": "LMTask"}.get(task, "S2TTask"))
    with chdir(recipe):
        trainer.main(cmd=["--config", f"conf/{name}.yaml", "--output_dir", f"exp/{name}", *flags])
    return recipe / "exp" / name


def decode(task: str, weights: Path, within: Path, wavs: Path, options: dict[str, Any]) -> dict[str, str]:
    """By ESPnet's inference command, run from the folder `within`, in a process that knows nothing of evomerge."""
    program = {"asr": "asr_inference", "s2t": "s2t_inference", "s2t_ctc": "s2t_inference_ctc"}[task]
    with tempfile.TemporaryDirectory() as name:
        scratch, prefix = Path(name), task[:3]
        # Importing ESPnet downloads these for its phoneme tokenizer, unless they are there.
        for archive in ("taggers/averaged_perceptron_tagger_eng.zip", "corpora/cmudict.zip"):
            (scratch / archive).parent.mkdir()
            zipfile.ZipFile(scratch / archive, "w").close()
        flags = {
            f"{prefix}_train_config": weights.with_name("config.yaml").absolute(),
            f"{prefix}_model_file": weights.absolute(),
            "data_path_and_name_and_type": f"{wavs.absolute()},speech,sound",
            "output_dir": scratch,
            "num_workers": 0,
            "log_level": "ERROR",
            **options,
        }
        command = [sys.executable, "-m", f"espnet2.bin.{program}", *(f"--{key}={flags[key]}" for key in flags)]
        done = subprocess.run(command, cwd=within, env=os.environ | {"NLTK_DATA": name}, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return read_texts(scratch / "1best_recog" / ("text" if task == "asr" else "text_nospecial"))


def read_texts(path: Path) -> dict[str, str]:
    rows = (line.partition(" ") for line in path.read_text(encoding="utf-8").splitlines())
    return {key: text.strip() for key, _, text in rows}
