"""Declare an option, and derive defaults and function signatures from a group of options."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast, get_args, get_type_hints

from gpiqa_ort.common.errors import GpiqaError

Group = TypeVar("Group", bound=Mapping[str, object])
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class UnknownOptionError(GpiqaError, TypeError):
    """A keyword argument that the function does not accept."""


class Option(NamedTuple):
    """The metadata of a group's field."""

    help: str
    default: object = None
    flag: str | None = None  # None derives it from the field's name
    parse: Callable[[list[str]], object] | None = None  # for a flag that may be repeated
    panel: str | None = None  # its heading in --help


class OptionField(NamedTuple):
    annotation: Any
    option: Option
    flag: str


@functools.cache
def get_option_fields(group: type) -> dict[str, OptionField]:
    """Return the fields of `group` by name, including the inherited ones."""
    hints = get_type_hints(group, include_extras=True)
    return {name: create_field(name, hint) for name, hint in hints.items()}


def create_field(name: str, hint: Any) -> OptionField:
    """`hint` is `Annotated[type, Option(...)]`."""
    annotation, option = get_args(hint)
    return OptionField(annotation, option, option.flag or f"--{name.replace('_', '-')}")


def select_options(group: type[Group], options: Mapping[str, object]) -> Group:
    """Return every option of `group`, with its value in `options` or else its default."""
    fields = get_option_fields(group).items()
    return cast(Group, {name: options.get(name, field.option.default) for name, field in fields})


def require_known_options(
    function_name: str, names: Iterable[str], known_names: Collection[str]
) -> None:
    if unknown_names := sorted(set(names).difference(known_names)):
        raise UnknownOptionError(
            f"{function_name} has no argument {', '.join(map(repr, unknown_names))}; "
            f"it takes {', '.join(sorted(known_names))}"
        )


def split_signature(
    function: Callable[..., object],
) -> tuple[list[inspect.Parameter], dict[str, OptionField]]:
    """Return the named parameters of `function` and the other fields of its `**Unpack[group]`."""
    parameters = inspect.signature(function).parameters
    *named_parameters, last_parameter = parameters.values()
    if last_parameter.kind is not inspect.Parameter.VAR_KEYWORD:
        return list(parameters.values()), {}
    [group] = get_args(last_parameter.annotation)
    fields = get_option_fields(group)
    return named_parameters, {name: fields[name] for name in fields if name not in parameters}


def expand_options(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Make `**options: Unpack[group]` behave as keyword-only parameters.

    `function` receives every option, with defaults filled in. `help` and `inspect.signature` list
    each option, and an unknown keyword raises UnknownOptionError.
    """
    parameters, fields = split_signature(function)
    defaults: dict[str, Any] = {name: field.option.default for name, field in fields.items()}
    parameters += (
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=defaults[name],
            annotation=field.annotation,
        )
        for name, field in fields.items()
    )
    known_names = {parameter.name for parameter in parameters} - {"self"}
    function_name = function.__qualname__.removesuffix(".__init__")

    @functools.wraps(function)
    def call_with_defaults(*arguments: Any, **keywords: Any) -> Result:
        require_known_options(function_name, keywords, known_names)
        return function(*arguments, **(defaults | keywords))

    signature = inspect.signature(function).replace(parameters=parameters)
    call_with_defaults.__signature__ = signature  # type: ignore[attr-defined]
    return call_with_defaults
