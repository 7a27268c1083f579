"""Derive a command's arguments and flags from its function's signature and option group."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin

import click
from click.core import ParameterSource

from gpiqa_ort.options.definition import OptionField, create_field, split_signature

CommandFunction = Callable[..., None]
# A union is parsed as the first of these that it includes.
_SCALAR_TYPES = (bool, str, float, int, Path)
_DEFAULT_PANEL = "Options"


class Argument(NamedTuple):
    """The metadata of a positional argument."""

    help: str


class FunctionCommand(click.Command):
    """Calls `function` with only the flags that the user gave, so that Python's defaults apply.

    Each parameter is annotated with an `Argument` or an `Option`, or is `**options: Unpack[group]`.
    """

    def __init__(self, function: CommandFunction) -> None:
        summary = function.__doc__
        super().__init__(function.__name__, callback=function, help=summary, short_help=summary)
        self._arguments: dict[str, Argument] = {}
        self._fields: dict[str, OptionField] = {}
        parameters, group_fields = split_signature(function)
        for parameter in parameters:
            annotation, metadata = get_args(parameter.annotation)
            if isinstance(metadata, Argument):
                self._add_argument(parameter.name, annotation, metadata)
            else:
                field = create_field(parameter.name, parameter.annotation)
                self._add_flag(parameter.name, field, parameter.default is inspect.Parameter.empty)
        for name, field in group_fields.items():
            self._add_flag(name, field, is_required=False)

    def _add_argument(self, name: str, annotation: Any, argument: Argument) -> None:
        value_type, is_list = _get_value_type(annotation)
        self._arguments[name] = argument
        self.params.append(
            click.Argument([name], type=value_type, nargs=-1 if is_list else 1, required=True)
        )

    def _add_flag(self, name: str, field: OptionField, is_required: bool) -> None:
        value_type, is_list = (
            (str, True) if field.option.parse else _get_value_type(field.annotation)
        )
        settings: dict[str, Any] = (
            {"is_flag": True} if value_type is bool else {"type": value_type, "multiple": is_list}
        )
        self._fields[name] = field
        self.params.append(
            click.Option(
                [field.flag, name], help=field.option.help, required=is_required, **settings
            )
        )

    def invoke(self, context: click.Context) -> None:
        context.params = {
            name: self._parse_value(name, value)
            for name, value in context.params.items()
            if context.get_parameter_source(name) is ParameterSource.COMMANDLINE
        }
        super().invoke(context)

    def _parse_value(self, name: str, value: object) -> object:
        if not isinstance(value, tuple):
            return value
        parse = self._fields[name].option.parse if name in self._fields else None
        return parse(list(value)) if parse else list(value)

    def format_help(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_usage(context, formatter)
        self.format_help_text(context, formatter)
        arguments = [(name.upper(), argument.help) for name, argument in self._arguments.items()]
        panels = {"Arguments": arguments, _DEFAULT_PANEL: []}
        for parameter in self.get_params(context):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(context)):
                field = self._fields.get(parameter.name or "")
                panels.setdefault((field and field.option.panel) or _DEFAULT_PANEL, []).append(row)
        for title, rows in panels.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


class CommandGroup(click.Group):
    """Lists its commands in the order of definition."""

    def add_function(self, function: CommandFunction) -> CommandFunction:
        self.add_command(FunctionCommand(function))
        return function

    def list_commands(self, context: click.Context) -> list[str]:
        return list(self.commands)


def _get_value_type(annotation: Any) -> tuple[type, bool]:
    """Return the type that one value is parsed as, and whether `annotation` is a list of them."""
    member_types = (annotation, *get_args(annotation))
    for member_type in member_types:
        if get_origin(member_type) is list:
            return get_args(member_type)[0], True
    return next(scalar for scalar in _SCALAR_TYPES if scalar in member_types), False
