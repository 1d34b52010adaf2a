"""Reading a YAML or JSON file of settings, which may be the config.yaml of an earlier run.

Scalars stay strings for the settings' own types to parse, because YAML would read `3e-4` as text and `off` as false.
"""

import json
import re
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from shoestring.errors import UserError
from shoestring.terminal import note

RECORD_KEY = "recorded"  # Under this key a run's config.yaml keeps the facts that are not settings.
DEFAULTS_KEY = "settled_defaults"  # This fact holds the values that the run gave to settings that were left open.
_KEY_SINCE_0_3 = "router_loss_follows_config"  # A run without this fact was started by version 0.2 or before.
MAX_BYTES = 2**20
MAX_NESTING = 20
# Only DeepSpeed, CocktailSGD and clm_model_tuning have these keys, and these groups of nested keys.
_FOREIGN_KEYS = {"train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping", "steps_per_print"}
_FOREIGN_KEYS |= {"dp_mode", "pipeline_group_size", "task_name", "gradient_accumulate_step", "load_pretrained_model"}
_FOREIGN_GROUPS = {"zero_optimization", "optimizer", "scheduler", "fp16", "bf16", "bittensor", "dataset", "training"}


@dataclass
class SettingsFile:
    """The content of a settings file."""

    values: dict[str, Any] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)  # Each is the "file:line: " that starts a setting's message.
    recorded: dict[str, yaml.Node] = field(default_factory=dict)  # Only a run's config.yaml has these facts.

    def for_another_job(self, overridden: Collection[str]) -> dict[str, Any]:
        """Returns the values without those that held only for the model and data of the run that wrote the file.

        `overridden` names the settings that the user gives beside the file.
        """
        values = dict(self.values)
        if not self.recorded:
            return values
        for name, node in _children(self.recorded.get(DEFAULTS_KEY)).items():
            # A value that the user has since edited is a choice, and stays.
            if name in values and values[name] == _value(node):
                del values[name]

        # `checkpoint` chose among the weights of the run's own base model. Version 0.2 wrote "last" as its default.
        is_from_0_2 = _KEY_SINCE_0_3 not in self.recorded
        if "model" in overridden or (is_from_0_2 and values.get("checkpoint") == "last"):
            values.pop("checkpoint", None)

        # Version 0.2 wrote down the number of steps without saying whether the user had chosen it.
        has_the_runs_steps = "steps" in self.recorded and values.get("steps") == _value(self.recorded["steps"])
        if is_from_0_2 and has_the_runs_steps and values.get("steps"):
            if values.get("epochs"):
                del values["steps"]
            elif "steps" not in overridden and "epochs" not in overridden:
                note(
                    f"{self.places['steps']}that run's length of {values['steps']} steps is kept. "
                    "For a length that follows the data, add --epochs or delete that line."
                )
        return values


def read_settings(path: Path) -> SettingsFile:
    """Reads a file of settings. A name may be spelt as a flag, and in any letter case."""
    root = read_tree(path)
    content = SettingsFile()
    if root is None:
        return content
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} must hold settings by name, such as 'seq_len: 512', with a space after the colon.")
    for key, node in root.value:
        place = f"{path}:{key.start_mark.line + 1}: "
        if not isinstance(key, yaml.ScalarNode):
            raise UserError(f"{place}a setting's name must be a word, as in 'seq_len: 512'.")
        name = re.sub(r"[\s-]+", "_", key.value.strip().lstrip("-").lower())
        if name in content.values:
            raise UserError(f"{place}{name} is set twice.")
        if name == RECORD_KEY:
            content.recorded = _children(node)
        else:
            content.values[name] = _value(node)
            content.places[name] = place
    if content.recorded:
        content.values.pop("data_rules", None)  # Run folders of version 0.2 hold this, which is no longer a setting.
    if _is_another_trainers(content.values):
        command = shlex.join(["shoestring", "import", str(path)])
        raise UserError(f"{path} is another trainer's config. Turn it into settings with: {command} > settings.yaml")
    return content


def read_tree(path: Path) -> yaml.Node | None:
    """Parses a YAML or JSON file into nodes, which know their line numbers. An empty file gives None."""
    return _parse(_text(path), path)


def _children(node: yaml.Node | None) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        return {}
    return {str(key.value): child for key, child in node.value}


def _is_another_trainers(values: Mapping[str, Any]) -> bool:
    if "data" in values or isinstance(values.get("model"), str):
        return False  # It is ours, at worst with a misspelt key.
    groups = {name for name, value in values.items() if isinstance(value, dict)}
    return bool(values.keys() & _FOREIGN_KEYS or groups & _FOREIGN_GROUPS)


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
    # Text that was pasted from a web page may have a no-break space after its colons.
    text = re.sub(r"(?m)^([\w-]+:)\xa0", r"\1 ", text)
    # A tab is white space to JSON, and is invisible at the end of a line, but YAML takes it in neither place.
    is_json = text.lstrip().startswith("{")
    ignorable_tab = r"\t" if is_json else r"(?m)\t(?=[ \t]{0,80}\r?$)"
    text = re.sub(ignorable_tab, " ", text)
    try:
        _check_nesting(text, path)
        return yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        raise UserError(_describe_syntax_error(error, text, path)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{path}:{line}: there is a control character (U+{error.character:04X}). Remove it.") from None


def _check_nesting(text: str, path: Path) -> None:
    """Refuses a file that is nested deeply enough to overflow the stack of YAML's recursive composer."""
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_NESTING:
            raise UserError(f"{path} is nested deeper than the limit of {MAX_NESTING} levels.")


def _describe_syntax_error(error: yaml.MarkedYAMLError, text: str, path: Path) -> str:
    mark = error.problem_mark or error.context_mark
    line = mark.line + 1 if mark else 1
    column = mark.column + 1 if mark else 1
    reason = ", ".join(filter(None, [error.context, error.problem]))
    if "'\\t'" in reason:
        reason = "there is a tab. Use spaces"
    elif "escape" in reason:
        reason += ". Write a path with / or in 'single quotes'"
    line_text = "".join(text.splitlines()[line - 1 : line])
    excerpt = line_text[max(0, column - 40) : column + 40]
    return f"{path}:{line}: not valid YAML or JSON at column {column} of {excerpt!r}: {reason}."


def _value(node: yaml.Node, nested: bool = False) -> Any:
    if isinstance(node, yaml.ScalarNode):
        # JSON writes an emoji as two escapes, which YAML leaves as two halves.
        whole = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return None if node.tag.endswith(":null") else whole
    if isinstance(node, yaml.SequenceNode) and not nested:
        return [_value(item, nested=True) for item in node.value]
    return {...: ...}  # No setting is nested, so its type will refuse this.
