"""Reading a YAML or JSON file of settings."""

from pathlib import Path
from typing import Any

import yaml

from shoestring.errors import UserError

RECORD_KEY = "recorded"  # where a run's config.yaml keeps facts that are not settings


def read_settings(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The file's values, and for each the "file:line: " that starts a message about it.

    Scalars stay strings for the settings' own types to parse: YAML would read `3e-4` as text and `off` as false.
    """
    try:
        root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise UserError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML or JSON: {' '.join(str(error).split())}") from None
    if root is None:
        return {}, {}
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} must hold settings by name, such as 'seq_len: 512'.")
    values: dict[str, Any] = {}
    places: dict[str, str] = {}
    for key, node in root.value:
        name, place = str(key.value).lower().replace("-", "_"), f"{path}:{key.start_mark.line + 1}: "
        if name in values:
            raise UserError(f"{place}{name} is set twice.")
        if name != RECORD_KEY:
            values[name], places[name] = _value(node), place
    return values, places


def _value(node: yaml.Node, nested: bool = False) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode) and not nested:
        return [_value(item, nested=True) for item in node.value]
    return {...: ...}  # no setting is nested, so its type refuses this
