"""Reading a YAML or JSON file of settings."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

import yaml

from shoestring.errors import UserError

RECORD_KEY = "recorded"  # where a run's config.yaml keeps facts that are not settings
DEFAULTS_KEY = "settled_defaults"  # among those facts
MAX_BYTES = 2**20
MAX_NESTING = 20
# Keys that only DeepSpeed, CocktailSGD and clm_model_tuning have, and the groups that they nest keys in.
_FOREIGN_KEYS = {"train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping", "steps_per_print"}
_FOREIGN_KEYS |= {"dp_mode", "pipeline_group_size", "task_name", "gradient_accumulate_step", "load_pretrained_model"}
_FOREIGN_GROUPS = {"zero_optimization", "optimizer", "scheduler", "fp16", "bf16", "bittensor", "dataset", "training"}


def read_settings(path: Path, with_settled_defaults: bool = False) -> tuple[dict[str, Any], dict[str, str]]:
    """The file's values, and for each the "file:line: " that starts a message about it.

    Scalars stay strings for the settings' own types to parse: YAML would read `3e-4` as text and `off` as false.
    A run's config.yaml also holds defaults that followed from its data and model, such as the number of steps. They are
    left out unless asked for, so that a new run with that file works them out for its own data.
    """
    root = read_tree(path)
    if root is None:
        return {}, {}
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} must hold settings by name, such as 'seq_len: 512', with a space after the colon.")
    values: dict[str, Any] = {}
    places: dict[str, str] = {}
    recorded = None
    for key, node in root.value:
        place = f"{path}:{key.start_mark.line + 1}: "
        if not isinstance(key, yaml.ScalarNode):
            raise UserError(f"{place}a setting's name must be a word, as in 'seq_len: 512'.")
        name = re.sub(r"[\s-]+", "_", key.value.strip().lstrip("-").lower())
        if name in values:
            raise UserError(f"{place}{name} is set twice.")
        if name == RECORD_KEY:
            recorded = node
        else:
            values[name], places[name] = _value(node), place
    if recorded and not with_settled_defaults:
        for name, default in _settled_defaults(recorded).items():
            # A value that the user has since edited is a choice, and stays.
            if values.get(name) == default:
                del values[name]
    if recorded:
        values.pop("data_rules", None)  # Run folders of version 0.2 hold this, which is no longer a setting.
    is_ours = "data" in values or isinstance(values.get("model"), str)  # at worst with a misspelt key
    nested = {name for name, value in values.items() if isinstance(value, dict)}
    if not is_ours and (values.keys() & _FOREIGN_KEYS or nested & _FOREIGN_GROUPS):
        command = shlex.join(["shoestring", "import", str(path)])
        raise UserError(f"{path} is another trainer's config. Turn it into settings with: {command} > settings.yaml")
    return values, places


def _settled_defaults(recorded: yaml.Node) -> dict[str, Any]:
    facts = recorded.value if isinstance(recorded, yaml.MappingNode) else []
    for key, node in facts:
        if key.value == DEFAULTS_KEY and isinstance(node, yaml.MappingNode):
            return {str(name.value): _value(default) for name, default in node.value if _value(default) is not None}
    return {}


def read_tree(path: Path) -> yaml.Node | None:
    return _parse(_text(path), path)


def _text(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise UserError(f"{path} is over the limit of {MAX_BYTES // 2**20} MiB for a settings file.")
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise UserError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def _parse(text: str, path: Path) -> yaml.Node | None:
    text = re.sub(r"(?m)^([\w-]+:)\xa0", r"\1 ", text)  # as pasted from a web page
    # Tabs are space to JSON, and invisible at the end of a line, but YAML takes neither.
    text = (
        text.replace("\t", " ")
        if text.lstrip().startswith("{")
        else re.sub(r"\t(?=[ \t]{0,80}\r?$)", " ", text, flags=re.M)
    )
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING:
                raise UserError(f"{path} is nested deeper than the limit of {MAX_NESTING} levels.")
        return yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line, column = (mark.line + 1, mark.column + 1) if mark else (1, 1)
        reason = ", ".join(filter(None, [error.context, error.problem]))
        if "'\\t'" in reason:
            reason = "there is a tab. Use spaces"
        elif "escape" in reason:
            reason += ". Write a path with / or in 'single quotes'"
        shown = "".join(text.splitlines()[line - 1 : line])[max(0, column - 40) : column + 40]
        raise UserError(f"{path}:{line}: not valid YAML or JSON at column {column} of {shown!r}: {reason}.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{path}:{line}: there is a control character (U+{error.character:04X}). Remove it.") from None


def _value(node: yaml.Node, nested: bool = False) -> Any:
    if isinstance(node, yaml.ScalarNode):
        # JSON writes an emoji as two escapes, which YAML leaves as two halves.
        whole = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return None if node.tag.endswith(":null") else whole
    if isinstance(node, yaml.SequenceNode) and not nested:
        return [_value(item, nested=True) for item in node.value]
    return {...: ...}  # no setting is nested, so its type refuses this
