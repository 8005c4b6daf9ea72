"""Hugging Face Whisper, kept resident while candidates' weights are swapped in."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, groupby, islice
from typing import Any, TypeVar

import numpy as np
import torch
import transformers

from evomerge.calibration.grams import GramRecorder
from evomerge.calibration.protocols import Grams, LayerInputs, LayerResidual, TraceCost, Transcription
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.families.whisper import is_whisper
from evomerge.checkpoints.families.whisper.prompt import GENERATION, PROMPT_KEYS
from evomerge.checkpoints.family import Prompt
from evomerge.checkpoints.prompts import prompt_of
from evomerge.checkpoints.views import read_companion
from evomerge.checkpoints.vocabulary import read_vocabulary
from evomerge.errors import InputError
from evomerge.evaluation.evaluator import EvaluatorOptions, Proxy, Transcript, in_batches
from evomerge.files import hash_values
from evomerge.speech.audio import Waveform
from evomerge.tensors.device import fast_half_precision, free_bytes
from evomerge.tensors.keeping import set_apart

from ..pytorch.configs import architecture_of, gathered, quietly, trying_config
from ..pytorch.encodings import Encodings
from ..pytorch.evaluator import ResidentEvaluator
from ..pytorch.expected_errors import ErrorCounter
from ..pytorch.resident import Resident
from .attention import Encoded
from .beams import search_beams
from .clips import Prepared, template_of
from .decoder import bytes_per_clip
from .decoding import GreedyRules, decode, detect_languages
from .drafts import runaway_period
from .encoding import encode
from .forcing import Forcing, forced_logits
from .prompts import Prompts
from .sketch import Sketcher, survey
from .tracing import Inputs, Residuals

_BATCH_SIZES = {"cpu": 8, "cuda": 32}
_SHARE_OF_FREE = 0.4
"""Of the memory that is free, what the caches of one batch may take."""

_LABELLED = 8
"""Clips that calibration transcribes at once. Its files are pinned by their bits, so free memory has no say."""

_GPU_ENCODER_WIDTH = 6144
"""Of a batch's clips together. A processor takes one clip at a time, whose activations stay in its cache."""

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Fidelity(Proxy):
    """A precision, and a way to encode, with which Whisper is decoded."""

    dtype: torch.dtype
    template: Prepared | None = None
    """If set, the encoder is sketched, with the padding that follows this clip."""

    is_trusted: bool = False
    """Plain greedy decoding, which is the proxy of a beam search."""

    @property
    def name(self) -> str:
        if self.is_trusted:
            return "greedy"
        return "sketch-" * bool(self.template) + str(self.dtype).removeprefix("torch.")


_EXACT = Fidelity(torch.float32)
_GREEDY = Fidelity(torch.float32, is_trusted=True)


def _empty_model(config: Any, generation: Any, device: str, dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        model = transformers.WhisperForConditionalGeneration(config)
    model = model.to(dtype).to_empty(device=device)
    model.proj_out.weight = model.get_input_embeddings().weight
    model.generation_config = generation
    return model


def _spelt(tokenizer: Any, token: int) -> str:
    return tokenizer.decode([token], skip_special_tokens=True, clean_up_tokenization_spaces=False)


def _is_foreign(name: str) -> bool:
    """Such as a training run's extra head, which Transformers passes over too."""
    return not name.startswith(("model.", "proj_out."))


def _unstated(forced: Prompt, generation: Mapping[str, Any]) -> list[str | None]:
    """The prompt, unless it is transcription in whatever language the generation config names."""
    named = generation.get("language") or dict(generation.get("forced_decoder_ids") or ()).get(1)
    is_stated = forced.task == "transcribe" and bool(forced.language) == bool(named)
    return [] if is_stated else [forced.language, forced.task]


class WhisperEvaluator(ResidentEvaluator):
    """Decodes a Hugging Face Whisper as its `generate` does."""

    takes = ("max_new_tokens", "beam_size")
    accepts = staticmethod(is_whisper)
    trace_cost = TraceCost(per_clip=0.15, per_window=3.0, streams=2)

    def __init__(self, reference: Checkpoint, options: EvaluatorOptions, device: str) -> None:
        folder, label = reference.folder, reference.label
        if folder is None or not self.accepts(reference):
            raise InputError(f"{label} is not a Hugging Face Whisper folder. Name one.")
        remedy = "Copy in those files of the model that it was tuned from, or name that model as the reference."
        if not (vocabulary := read_vocabulary(reference)):
            raise InputError(f"{label} has no tokenizer (tokenizer.json, or vocab.json and merges.txt). {remedy}")
        architecture = architecture_of(reference)
        with gathered(architecture, reference.companions()) as files:
            try:
                self._tokenizer = transformers.WhisperTokenizer.from_pretrained(files)
            except (OSError, ValueError):
                raise InputError(f"{label} has an incomplete or damaged tokenizer. {remedy}") from None
            try:
                self._extractor = transformers.WhisperFeatureExtractor.from_pretrained(files)
            except OSError:
                raise InputError(f"{label} needs preprocessor_config.json. {remedy}") from None
        self._reference = reference
        forced = prompt_of(reference, reference)
        if not (generation := read_companion(reference.companions(), GENERATION)):
            raise InputError(f"{label} needs {GENERATION}. {remedy}")
        # Each candidate brings its own prompt. Under the flag, Transformers would discard Whisper's own keys.
        unprompted = {key: generation[key] for key in generation if key not in (*PROMPT_KEYS, "_from_model_config")}
        self._generation = transformers.GenerationConfig.from_dict(unprompted)
        with trying_config(reference):
            self._config = transformers.WhisperConfig.from_dict(dict(architecture))
            transformers.WhisperForConditionalGeneration(self._config)
        if self._extractor.feature_size != self._config.num_mel_bins:
            raise InputError(
                f"{label} takes {self._config.num_mel_bins} mel bins, but its feature extractor makes "
                f"{self._extractor.feature_size}. {remedy}"
            )
        self._extractor.dither = 0.0
        self._device, self._encodings = device, Encodings(device)
        build = partial(_empty_model, self._config, self._generation, device)
        self._resident = Resident(build, device, str(folder / "config.json"), _is_foreign)
        self.batch_size = _BATCH_SIZES[device]
        self._prompts = Prompts(label, self._config, self._generation, options.max_new_tokens)
        self._beams: int = options.beam_size or self._generation.num_beams or 1
        self._counter = ErrorCounter(partial(_spelt, self._tokenizer))
        self._sketcher: tuple[str, Sketcher] | None = None
        self._calibration_prompt = Prompt(forced.language)
        """A model's statistics are known by its weights, so they must not depend on its own generation config."""

        unstated = _unstated(forced, generation) if self._prompts.multilingual else []
        self.fingerprint = hash_values(vocabulary, architecture, self._extractor.to_dict(), generation, *unstated)
        self.sample_rate: int = self._extractor.sampling_rate
        self.longest_clip: float = self._extractor.chunk_length

    def check_language(self, language: str | None) -> None:
        self._prompts.language_token(language or self._calibration_prompt.language)

    def prepare(self, audio: Waveform, language: str | None) -> Prepared:
        # Once the analysis window has passed the audio, all frames are alike.
        length = min(self._extractor.n_samples, len(audio) + 2 * self._extractor.n_fft)
        [features] = self._extractor(
            audio, sampling_rate=self.sample_rate, max_length=length, return_tensors="np"
        ).input_features
        varying = np.flatnonzero((features != features[:, -1:]).any(axis=0))
        return Prepared(features[:, : varying.max(initial=-1) + 2].copy(), self._prompts.language_token(language))

    def load(self, candidate: Checkpoint) -> None:
        self._forced = prompt_of(candidate, self._reference)
        self._resident.load(candidate)
        self._encoder_identity = self._resident.identity(lambda name: ".encoder." in name)

    def release(self) -> None:
        super().release()
        self._sketcher = None

    @torch.inference_mode()
    def transcribe(self, prepared: Sequence[Prepared], drafts: Sequence[Sequence[int]]) -> list[Transcript]:
        return self._transcripts(self._decode(prepared, drafts, self._beams))

    def proxies(self, examples: Sequence[Prepared]) -> list[Fidelity]:
        greedy = [_GREEDY] if self._beams > 1 else []
        if not self._prompts.is_argmax:
            return greedy
        half = fast_half_precision(self._device)
        whole = [Fidelity(half)] if half else []
        if self._device == "cuda":  # Sketching goes clip by clip, which would leave a GPU idle.
            return whole + greedy
        return [Fidelity(dtype, template_of(examples)) for dtype in (half, torch.float32) if dtype] + whole + greedy

    @torch.inference_mode()
    def screen(
        self, prepared: Sequence[Prepared], drafts: Sequence[Sequence[int]], proxy: Fidelity
    ) -> list[Transcript]:
        if proxy.is_trusted:
            return self._transcripts(self._decode(prepared, drafts, beams=1))
        model, encoded = self._resident.model(proxy.dtype), self._encode(prepared, proxy)
        rules = replace(self._prompts.rules, stops_runaways=True)
        decoded = self._greedy(model, encoded, self._prompts_for(model, prepared, encoded, self._forced), drafts, rules)
        for tokens in decoded:
            # A runaway is charged for the words that it would have gone on to repeat.
            if period := runaway_period(tokens):
                tokens += islice(cycle(tokens[-period:]), rules.max_new_tokens - len(tokens))
        return self._transcripts(decoded)

    @torch.inference_mode()
    def expected_errors(
        self, prepared: Sequence[Prepared], references: Sequence[str], proxy: Fidelity | None
    ) -> list[float]:
        fidelity, rules = proxy or _EXACT, self._prompts.rules
        model, encoded = self._resident.model(fidelity.dtype), self._encode(prepared, fidelity)
        spelt = [self._tokenizer.encode(f" {text}".rstrip(), add_special_tokens=False) for text in references]
        prompts = self._prompts_for(model, prepared, encoded, self._forced)
        texts = [
            Transcription(prompt, own[: self._prompts.room - 1]) for prompt, own in zip(prompts, spelt, strict=True)
        ]
        logits = forced_logits(model, model.get_parameter, encoded, texts, rules.suppressed)
        return self._counter.counts(logits, [[*text.tokens, rules.end] for text in texts])

    @torch.inference_mode()
    def layer_inputs(self, prepared: Sequence[Prepared]) -> Grams:
        model = self._resident.model()
        recorder, encoded = GramRecorder(model, lambda name: name != "proj_out.weight"), []
        for clip in prepared:
            with recorder.recording(clip.counted_rows):
                encoded.append(encode(model.get_encoder(), torch.tensor(clip.features)))
        for clip, audio, text in zip(prepared, encoded, self._pseudo_labels(model, prepared, encoded), strict=True):
            with recorder.recording(clip.counted_rows):
                fed = torch.tensor([text.prompt + text.tokens], device=self._device)
                model.get_decoder()(input_ids=fed, encoder_hidden_states=audio.states[None], use_cache=False)
        return recorder.grams

    def layer_stream(self, model: Checkpoint, prepared: Sequence[Prepared]) -> Iterator[LayerInputs]:
        forcing = self.forcing(prepared)
        texts = forcing.transcribe(prepared, forcing.encode(prepared))
        template, *clips = (torch.tensor(clip.features) for clip in (template_of(prepared), *prepared))
        return Inputs(self._resident.model(), model).walk(forcing.sketcher.window, template, clips, lambda _: texts)

    def trace(
        self,
        teacher: Checkpoint,
        prepared: Sequence[Prepared],
        corrections: Mapping[str, torch.Tensor],
        catch_up: float,
    ) -> Iterator[LayerResidual]:
        template, *clips = (torch.tensor(clip.features) for clip in (template_of(prepared), *prepared))
        model = self._resident.model()
        window, _ = survey(model.get_encoder(), template)
        transcribe = partial(self._pseudo_labels, model, prepared)
        yield from Residuals(model, corrections, teacher, catch_up).walk(window, template, clips, transcribe)

    def forcing(self, examples: Sequence[Prepared]) -> Forcing:
        # Gradients would vanish in float16.
        is_fast = fast_half_precision(self._device) == torch.bfloat16
        model = self._resident.model(torch.bfloat16 if is_fast else torch.float32)
        template = torch.tensor(template_of(examples).features)
        return Forcing(model, template, self._prompts.rules.suppressed, partial(self._pseudo_labels, model))

    def _decode(self, prepared: Sequence[Prepared], drafts: Sequence[Sequence[int]], beams: int) -> list[list[int]]:
        """What `generate` gives for each clip alone."""
        if not self._prompts.is_argmax:
            return self._generate(prepared, beams)
        model, encoded = self._resident.model(), self._encode(prepared, _EXACT)
        prompts, rules = self._prompts_for(model, prepared, encoded, self._forced), self._prompts.rules
        if beams == 1:
            decoded = self._greedy(model, encoded, prompts, drafts, rules)
        else:
            search = partial(search_beams, model, beams=beams, rules=rules, ending=self._prompts.beam_rules)
            decoded = self._in_memory(search, model.dtype, encoded, prompts, beams=beams)
        # Timestamps, which a model can emit unasked, make `generate` cut the clip there and decode the rest anew.
        last = self._generation.no_timestamps_token_id
        timed = [index for index, tokens in enumerate(decoded) if max(tokens, default=0) > last]
        for index, tokens in zip(timed, self._generate([prepared[index] for index in timed], beams), strict=True):
            decoded[index] = tokens
        return decoded

    def _greedy(
        self,
        model: Any,
        encoded: Sequence[Encoded],
        prompts: Sequence[Sequence[int]],
        drafts: Sequence[Sequence[int]],
        rules: GreedyRules,
    ) -> list[list[int]]:
        return self._in_memory(partial(decode, model, rules=rules), model.dtype, encoded, prompts, drafts)

    def _in_memory(
        self,
        work: Callable[..., list[_Result]],
        dtype: torch.dtype,
        *columns: Sequence[Any],
        beams: int = 1,
        copies: int = 1,
    ) -> list[_Result]:
        """`work` on as many clips at once as the memory that is free now holds. Each column has an entry for each."""
        each = copies * bytes_per_clip(self._config, dtype, beams)
        size = max(1, min(self.batch_size, int(_SHARE_OF_FREE * free_bytes(self._device) / each)))
        batches = zip(*(in_batches(column, size) for column in columns), strict=True)
        return [result for batch in batches for result in work(*batch)]

    @torch.inference_mode()
    def _pseudo_labels(
        self, model: Any, prepared: Sequence[Prepared], encoded: Sequence[Encoded]
    ) -> list[Transcription]:
        # The study's token limit and beams have no say, so that a recipe alone gives the same weights.
        rules = replace(self._prompts.rules, max_new_tokens=self._prompts.room, stops_runaways=True)
        prompts = self._prompts_for(model, prepared, encoded, self._calibration_prompt)
        decoded = []
        for batch, starts in zip(in_batches(encoded, _LABELLED), in_batches(prompts, _LABELLED), strict=True):
            decoded += decode(model, batch, starts, [()] * len(batch), rules)
        return list(map(Transcription, prompts, decoded))

    def _encode(self, prepared: Sequence[Prepared], fidelity: Fidelity) -> list[Encoded]:
        encoder = self._resident.model(fidelity.dtype).get_encoder()
        key = hash_values(self._encoder_identity, fidelity.name, fidelity.template and fidelity.template.digest)

        def fresh(clips: list[Prepared]) -> Iterator[Encoded]:
            if fidelity.template:
                if not (self._sketcher and self._sketcher[0] == key):
                    self._sketcher = None  # Before its successor takes as much memory.
                    self._sketcher = key, Sketcher(encoder, torch.tensor(fidelity.template.features))
                made: Iterable[Encoded] = (self._sketcher[1].encode(torch.tensor(clip.features)) for clip in clips)
            elif self._device == "cpu":
                made = (encode(encoder, torch.tensor(clip.features)) for clip in clips)
            else:
                made = self._encode_in_batches(encoder, clips)
            return (replace(one, states=set_apart(one.states)) for one in made)

        return self._encodings.fetch(key, prepared, fresh)

    def _encode_in_batches(self, encoder: Any, clips: Sequence[Prepared]) -> Iterator[Encoded]:
        """They are filled up to one size, so that a clip's bits do not depend on how many others were kept."""
        size = min(16, max(1, _GPU_ENCODER_WIDTH // self._config.d_model))
        for batch in in_batches(clips, size):
            windows = self._windows(islice(cycle(batch), size))
            yield from map(Encoded, encoder(windows.to(encoder.dtype)).last_hidden_state[: len(batch)])

    def _windows(self, clips: Iterable[Prepared]) -> torch.Tensor:
        return torch.cat([clip.window(self._extractor.nb_max_frames) for clip in clips]).to(self._device)

    def _prompts_for(
        self, model: Any, prepared: Sequence[Prepared], encoded: Sequence[Encoded], forced: Prompt
    ) -> list[list[int]]:
        named = [clip.language or self._prompts.language_token(forced.language) for clip in prepared]
        languages = [self._generation.lang_to_id[token] if token else None for token in named]
        if self._prompts.multilingual:
            unknown = [index for index, token in enumerate(named) if not token]
            detected = self._in_memory(partial(detect_languages, model), model.dtype, [encoded[i] for i in unknown])
            for index, language in zip(unknown, detected, strict=True):
                languages[index] = language
        return [self._prompts.prompt(language, forced.task) for language in languages]

    def _transcripts(self, decoded: Sequence[list[int]]) -> list[Transcript]:
        texts = self._tokenizer.batch_decode(decoded, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return [Transcript(text, tuple(tokens)) for text, tokens in zip(texts, decoded, strict=True)]

    def _generate(self, prepared: Sequence[Prepared], beams: int) -> list[list[int]]:
        """By Transformers, in whose batches every clip has a language or none has."""
        decoded = []
        for _, alike in groupby(prepared, key=lambda clip: clip.language is None):
            work = partial(self._generate_batch, beams=beams)
            decoded += self._in_memory(work, torch.float32, list(alike), copies=2 * beams)
        return decoded

    def _generate_batch(self, clips: Sequence[Prepared], beams: int) -> list[list[int]]:
        languages = [clip.language or self._prompts.language_token(self._forced.language) for clip in clips]
        asked = {"language": languages if all(languages) else None, "task": self._forced.task}
        features, rules = self._windows(clips), self._prompts.rules
        with quietly():
            rows = self._resident.model().generate(
                features,
                attention_mask=torch.ones_like(features[:, 0], dtype=torch.long),
                max_new_tokens=rules.max_new_tokens,
                num_beams=beams,
                **(asked if self._prompts.multilingual else {}),
            )
        return [
            [token for token in row if token not in (rules.end, self._generation.pad_token_id)] for row in rows.tolist()
        ]
