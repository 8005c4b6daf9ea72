"""The `model_config.yaml` of a NeMo archive.

It is handled as YAML's nodes, which keep each value's form: OmegaConf reads `1e-05` and `${...}` in its own way.
"""

import re
from collections.abc import Collection
from pathlib import Path

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from evomerge.config.yaml_extent import check_extent
from evomerge.errors import InputError
from evomerge.limits import ESPNET_CONFIG_BYTES, ESPNET_CONFIG_VALUES

CONFIG_NAME = "model_config.yaml"

_LABELS = (("decoder", "vocabulary"), ("joint", "vocabulary"), ("labels",))
_COMMENT = re.compile(r"(?:^|\s)#(.*)")
_DATA_KEY = re.compile(r"manifest(_filepaths?|_paths?|s)?$|audio_filepaths$|^(cuts_path|shar_path|input_cfg)$")
_PATH_KEY = re.compile(r"(^|_)(dir|folder|root|file|path|filepath|filename)s?$")
_PATH = re.compile(r"""(^|[\s,=\['"])((~\w*|\.\.?|[A-Za-z]:|\\)?[/\\][\w.]|\w+://)""")


def config_labels(text: bytes, archive: Path) -> tuple[str, ...]:
    """The characters of a model that has no tokenizer. Empty if it lists none."""
    root = _compose(text, archive)
    for keys in _LABELS:
        node = root
        for key in keys:
            entries = node.value if isinstance(node, MappingNode) else ()
            node = next((value for name, value in entries if name.value == key), None)
        if isinstance(node, SequenceNode) and node.value:
            return tuple(label.value for label in node.value if isinstance(label, ScalarNode))
    return ()


def without_local_paths(text: bytes, members: Collection[str], archive: Path) -> bytes:
    """NeMo opens no data when it restores a model, and finds the tokenizer among the archive's `members`."""
    root = _compose(text, archive)
    if root is None:
        return text
    before, after = (yaml.serialize(node, allow_unicode=False) for node in (root, _cleared(root, "", members)))
    comments = " ".join(_COMMENT.findall(text.decode(errors="replace")))
    return text if before == after and not _PATH.search(comments) else after.encode()


def _cleared(node: Node, key: str, members: Collection[str]) -> Node:
    """A copy of what lies under `key`."""
    if key in ("labels", "vocabulary") and isinstance(node, SequenceNode):  # A token may look like a path.
        return node
    if _DATA_KEY.search(key) and not (isinstance(node, ScalarNode) and not node.tag.endswith(":str")):
        return _null()
    if isinstance(node, MappingNode):
        entries = [(name, _cleared(value, str(name.value), members)) for name, value in node.value]
        return MappingNode(node.tag, entries, flow_style=node.flow_style)
    if isinstance(node, SequenceNode):
        return SequenceNode(node.tag, [_cleared(item, key, members) for item in node.value], flow_style=node.flow_style)
    *folders, name = re.split(r"[/\\]", node.value)
    if node.value.startswith("nemo:") or not (folders and (_PATH_KEY.search(key) or _PATH.search(node.value))):
        return node
    if name in members:
        return ScalarNode(node.tag, f"nemo:{name}")
    # NeMo joins file names to a tokenizer's `dir`, and then looks for them in the archive.
    return ScalarNode(node.tag, "tokenizer") if key == "dir" else _null()


def _null() -> Node:
    return ScalarNode("tag:yaml.org,2002:null", "null")


def _compose(text: bytes, archive: Path) -> Node | None:
    place, loader = f"{archive}, {CONFIG_NAME}", getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        check_extent(yaml.parse(text, loader), place, ESPNET_CONFIG_VALUES, ESPNET_CONFIG_BYTES)
        return yaml.compose(text, loader)
    except yaml.YAMLError as error:
        problem = getattr(error, "problem", None) or "it is not text"
        raise InputError(f"{place}: not valid YAML ({problem}). Save the model again with NeMo's `save_to`.") from None
