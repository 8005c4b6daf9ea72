"""The most that is read of a user's files. Each is above anything real. `docs/reference/limits.md` lists them."""

DOCUMENT_BYTES = 2**20
DOCUMENT_VALUES = 100_000
"""Of a study or a recipe. Keys count too, and an alias counts as all that it stands for."""

ESPNET_CONFIG_BYTES = 2**25
ESPNET_CONFIG_VALUES = 1_000_000
"""It holds the token list."""

YAML_DEPTH = 32
YAML_VALUE_CHARACTERS = 2**16

TEXT_BYTES = 2**28
"""Of any other file that is read whole, such as a tokenizer or a shard index."""

MANIFEST_BYTES = 2**32
MANIFEST_LINES = 20_000_000
MANIFEST_LINE_BYTES = 2**26
"""A line may be a JSON array of a whole set."""

TRANSCRIPT_CHARACTERS = 1_000_000
CLIP_HOURS = 6
CLIP_SAMPLES = 2**31
"""Of all channels together."""

LAYERS = 1000
"""Of one stack."""

GGUF_LIST_ENTRIES = 2_000_000
ADAPTER_RANK = 4096
BEAM_SIZE = 1000
COMMAND_SECONDS = 1_000_000
DOMAIN_WEIGHT = 1e12


def in_units(size: int) -> str:
    """A limit in bytes, as messages give it."""
    return f"{size / 2**30:g} GiB" if size >= 2**30 else f"{size / 2**20:g} MiB"
