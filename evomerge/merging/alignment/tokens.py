"""A recipe's `tokenizer`: choosing the output's vocabulary, and aligning every model with it."""

import re
from collections.abc import Callable, Mapping, Sequence

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.tokenizer_files import with_token_ids, with_tokenizer_of, with_tokens
from evomerge.checkpoints.views import RowMap, as_companion, read_companion
from evomerge.checkpoints.vocabulary import read_vocabulary
from evomerge.errors import InputError
from evomerge.merging.alignment.token_rows import Aligned, Alignment, GivenRow, token_tensors
from evomerge.recipes.tokenizer import RowSource, Tokenizer

_CTC_ROLES = {"pad_token": "<pad>", "unk_token": "<unk>", "word_delimiter_token": "|"}
_GENERATION = "generation_config.json"


class _Vocabulary:
    """A model's tokens, and the number of rows that it has for them, which may be more or fewer."""

    def __init__(self, model: Checkpoint, owner: Checkpoint) -> None:
        """`owner` has the tokenizer."""
        self.model = model
        self.files = owner.companions()
        self.listed = read_vocabulary(owner)
        sizes = {model.info(name).shape[0] for name in token_tensors(model)}
        if len(sizes) != 1:
            raise InputError(f"{model.label}: cannot tell which tensors have a row for each token. Remove `tokenizer`.")
        [self.size] = sizes
        self.tokens = dict(self.listed)
        self.implied_from: int | None = None
        """The row from which tokens are known by their ids, as timestamps are, whether or not they are listed."""
        for row, token in self.listed.items():
            if implied := model.family.implied_tokens.get(token):
                self.implied_from = row + 1
                if implied[0] not in self.listed.values():
                    self.tokens = dict(zip(range(row + 1, self.size), implied, strict=False)) | self.listed

    @property
    def roles(self) -> list[str]:
        """How a CTC tokenizer spells the blank, the unknown token and the gap between words."""
        settings = read_companion(self.files, "special_tokens_map.json")
        settings |= read_companion(self.files, "tokenizer_config.json")
        names = [settings.get("tokenizer_class"), *(self.model.config.get("architectures") or ())]
        if not any("CTC" in str(name) for name in names):
            return []
        blank = self.tokens.get(self.model.config.get("pad_token_id", -1), "<pad>")
        spellings = [settings.get(role) or usual for role, usual in (_CTC_ROLES | {"pad_token": blank}).items()]
        return [spelling["content"] if isinstance(spelling, dict) else spelling for spelling in spellings]

    def adopt_spellings(self, host: "_Vocabulary") -> None:
        present = set(self.tokens.values())
        spellings = {
            ours: theirs for ours, theirs in zip(self.roles, host.roles, strict=False) if theirs not in present
        }
        self.tokens = {row: spellings.get(token, token) for row, token in self.tokens.items()}

    def rows(self) -> dict[str | int, int]:
        """The row of each token. A spare row, which has no token, stands under its own number."""
        return {self.tokens.get(row, row): row for row in range(self.size)}


def align_by_token(
    request: Tokenizer,
    resolve: Callable[[str], Checkpoint],
    models: Sequence[Checkpoint],
    base: str | None,
    donors: Callable[[str], Sequence[Sequence[Checkpoint]]],
) -> list[Checkpoint]:
    """`models` over one vocabulary. The first is the reference, whose config and companion files are made to match.

    `donors` gives, for a tensor, the groups of models from which missing rows come, the preferred first.
    """
    reference = models[0]
    vocabularies = {model: _read(model, reference) for model in (*models, *map(resolve, request.models(base)))}
    own = [vocabularies[model] for model in models]
    host = vocabularies[resolve(named)] if (named := request.host(base)) else own[0]
    if request.source == "union" and host.implied_from:
        # Such a model's special tokens are found by their ids, which its fullest tokenizer has right.
        host = max(own, key=lambda vocabulary: len(vocabulary.tokens))
    for vocabulary in vocabularies.values():
        vocabulary.adopt_spellings(host)

    wanted = [t for v in own for row, t in sorted(v.tokens.items()) if row < v.size] * (request.source == "union")
    known = set(host.tokens.values())
    new = [token for token in dict.fromkeys([*wanted, *request.tokens]) if token not in known]
    _check_extension(host, own, [token for token in new if token not in request.tokens])
    tokens = host.tokens | dict(enumerate(new, max(host.tokens) + 1))
    places = {token: row for row, token in tokens.items()}
    size = max([host.size, *(places[token] + 1 for token in (*wanted, *request.tokens))])
    size += -size % (request.pad_to_multiple_of or 1)

    rows = {model: vocabulary.rows() for model, vocabulary in vocabularies.items()}
    row_maps = {m: RowMap(0, tuple(rows[m].get(tokens.get(row, row), -1) for row in range(size))) for m in vocabularies}
    given = [
        _given(token, entry.source, GivenRow(places[token], entry.force), resolve, rows)
        for token, entry in request.tokens.items()
        if entry.source
    ]
    names = token_tensors(reference)
    for model in vocabularies:
        _check_rows_fit(reference, model, names)
    alignment = Alignment(row_maps, {name: [*donors(name), list(vocabularies)] for name in names}, given)

    companions = with_tokenizer_of(reference.companions(), host.files)
    if new:
        unlisted = {row: token for row, token in tokens.items() if row not in host.listed}
        companions = with_tokens(companions, unlisted, [vocabulary.files for vocabulary in vocabularies.values()])
    config = with_token_ids(reference.config, _mover(own[0], places), host.model.config) | {"vocab_size": size}
    if generation := read_companion(companions, _GENERATION):
        moved = with_token_ids(generation, _mover(own[0], places), read_companion(host.files, _GENERATION))
        for vocabulary in vocabularies.values() if "lang_to_id" in moved else ():
            theirs = with_token_ids(read_companion(vocabulary.files, _GENERATION), _mover(vocabulary, places), {})
            moved["lang_to_id"] = (theirs.get("lang_to_id") or {}) | moved["lang_to_id"]
        if moved != generation:
            companions[_GENERATION] = as_companion(moved)
    return [Aligned(reference, alignment, config, companions), *(Aligned(model, alignment) for model in models[1:])]


def _read(model: Checkpoint, reference: Checkpoint) -> _Vocabulary:
    """A trainer's checkpoint often has no tokenizer. If it has the reference's number of rows, it has its tokens."""
    vocabulary = _Vocabulary(model, model)
    if not vocabulary.listed:
        vocabulary = _Vocabulary(model, reference)
        if not vocabulary.listed or vocabulary.size != _Vocabulary(reference, reference).size:
            raise InputError(
                f"{model.label} has no tokenizer.json or vocab.json to say which token each of its rows stands for. "
                "Name a model folder that has one, or remove `tokenizer`."
            )
    return vocabulary


def _check_extension(host: _Vocabulary, others: Sequence[_Vocabulary], new: Sequence[str]) -> None:
    """Where the last ids stand for implied tokens, text tokens cannot be put after them."""
    for other in others if host.implied_from else ():
        text = {token for row, token in other.tokens.items() if row < (other.implied_from or other.size)}
        if foreign := [token for token in new if token in text and not re.fullmatch(r"<\|.*\|>", token)]:
            raise InputError(
                f"no union exists of the vocabularies of {host.model.label} and {other.model.label}: they split text "
                f"differently ({len(foreign)} tokens, such as {foreign[0]!r}). Name one as the `source` of `tokenizer`."
            )


def _check_rows_fit(reference: Checkpoint, model: Checkpoint, names: Sequence[str]) -> None:
    for name in names:
        if name in reference.tensors and name not in token_tensors(model):
            raise InputError(f"{reference.label} has the tensor {name}, but {model.label} does not. Remove it.")
        if name in reference.tensors and model.info(name).shape[1:] != reference.info(name).shape[1:]:
            raise InputError(f"the rows of {name} differ in width in {model.label} and {reference.label}. Remove one.")


def _given(
    token: str,
    source: RowSource,
    zeros: GivenRow,
    resolve: Callable[[str], Checkpoint],
    rows: Mapping[Checkpoint, Mapping[str | int, int]],
) -> GivenRow:
    if not source.model:
        return zeros
    model = resolve(source.model)
    row = rows[model].get(source.token or token) if source.token_id is None else source.token_id
    if row is None or row not in rows[model].values():
        sought = repr(source.token or token) if source.token_id is None else source.token_id
        raise InputError(f"tokenizer.tokens.{token}: {model.label} has no token {sought}. Choose another `source`.")
    return GivenRow(zeros.row, zeros.force, model, row)


def _mover(vocabulary: _Vocabulary, places: Mapping[str, int]) -> Callable[[int], int | None]:
    """An id that is no token's, such as -1, stays as it is."""
    return lambda row: places.get(vocabulary.tokens[row]) if row in vocabulary.tokens else row
