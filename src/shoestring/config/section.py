"""What every group of settings is built from."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ByteSize, ConfigDict, Field
from pydantic.fields import FieldInfo

_UNIT_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


class Section(BaseModel):
    """Settings that one part of the product reads. The docstring titles the group in `--help`."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )


def setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


def default_text(field: FieldInfo) -> str:
    """The default as it would be typed, or nothing where there is none."""
    match field.default:
        case None:
            return ""
        case bool(value):
            return "on" if value else "off"
        case tuple(values):
            return " ".join(map(str, values))
        case value if field.annotation is ByteSize:
            return f"{value / 2**30:g}GiB"
        case value:
            return f"{value:g}" if isinstance(value, float) else str(value)


def _has_unit(size: int) -> int:
    if size < 2**20:
        raise ValueError("give a size with its unit, such as 23GiB")
    return int(size)


def _to_seconds(value: object) -> object:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d+\.?\d*(?:e[+-]?\d+)?) *(s|m|min|h|d|)", value.strip().lower())
    if not match:
        raise ValueError("give a time such as 90s, 30m, 12h or 2d")
    return float(match[1]) * _UNIT_SECONDS[match[2] or "s"]


def _to_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


Bytes = Annotated[ByteSize, AfterValidator(_has_unit)]
Seconds = Annotated[float, Field(gt=0), BeforeValidator(_to_seconds)]
AS_LIST = BeforeValidator(_to_list)  # one value stands for a list of one
Texts = Annotated[tuple[str, ...], AS_LIST]
