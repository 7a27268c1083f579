"""Parse the values of a flag that may be repeated."""

import json

from gpiqa_ort.common.errors import GpiqaError


def parse_list(values: list[str]) -> list[str]:
    """Split `values` at commas and whitespace."""
    return " ".join(values).replace(",", " ").split()


def parse_int_list(values: list[str]) -> list[int]:
    try:
        return list(map(int, parse_list(values)))
    except ValueError as error:
        raise GpiqaError(f"expected integers such as 1,2,4; got {','.join(values)!r}") from error


def parse_mapping(values: list[str]) -> dict[str, str]:
    if malformed_values := [value for value in values if "=" not in value]:
        raise GpiqaError(f"expected NAME=VALUE; got {malformed_values[0]!r}")
    return dict(value.split("=", 1) for value in values)


def parse_json_mapping(values: list[str]) -> dict[str, object]:
    """Decode each value that is valid JSON, because the string "false" would be truthy."""
    return {name: _parse_json_value(value) for name, value in parse_mapping(values).items()}


def _parse_json_value(value: str) -> object:
    try:
        return json.loads(value.lower() if value.lower() in {"true", "false"} else value)
    except ValueError:
        return value
