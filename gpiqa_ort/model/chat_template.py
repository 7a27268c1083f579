"""The model's chat template, rendered in a sandbox with the conventions of transformers."""

import datetime
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import msgspec

from gpiqa_ort.common.errors import GpiqaError, get_first_line
from gpiqa_ort.common.serialization import read_optional_json
from gpiqa_ort.model.tokenizer_config import read_tokenizer_config, validate_json

# The date that `strftime_now` formats, so that prompts and scores don't depend on the clock.
FIXED_DATE = datetime.datetime(2025, 1, 1)
_RENDER_ARGUMENTS = {"messages", "add_generation_prompt"}
_END_SENTINEL = "GPIQA_END_OF_FINAL_MESSAGE"


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _TemplateFile(msgspec.Struct):
    chat_template: str | list[_NamedTemplate] | dict[str, str] | None = None


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks text for training masks, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's tojson escapes HTML


def _read_source(root: Path) -> str | None:
    if (path := root / "chat_template.jinja").is_file():
        try:
            return path.read_text(encoding="utf-8")
        except UnicodeDecodeError as error:
            raise GpiqaError(f"{path} is not UTF-8 ({error}); save it as UTF-8") from error
    for path in (root / "tokenizer_config.json", root / "chat_template.json"):
        source = validate_json(read_optional_json(path), _TemplateFile, path).chat_template
        if isinstance(source, list):
            source = {entry.name: entry.template for entry in source}
        if isinstance(source, dict):
            source = source.get("default")
        if source:
            return source
    return None


def _require_referenced(names: Collection[str], syntax_tree: jinja2.nodes.Template) -> None:
    """Raise for a variable in `names` whose value the template cannot read."""
    loaded_names = {
        node.name for node in syntax_tree.find_all(jinja2.nodes.Name) if node.ctx == "load"
    }
    input_names = (
        jinja2.meta.find_undeclared_variables(syntax_tree) & loaded_names
    ) - _RENDER_ARGUMENTS
    for name in names:
        if name in _RENDER_ARGUMENTS:
            raise GpiqaError(f"gpiqa sets the template variable {name!r}; remove --template-var")
        if name not in input_names:
            raise GpiqaError(
                f"the chat template never reads the variable {name!r} (it reads: "
                f"{', '.join(sorted(input_names)) or 'none'}); correct or remove --template-var"
            )


class ChatTemplate:
    def __init__(
        self, root: Path, variables: Mapping[str, object], *, allow_unused: bool = False
    ) -> None:
        """Raise if the template never reads an entry of `variables`, unless `allow_unused`."""
        source = _read_source(root)
        if not source:
            raise GpiqaError(
                f"{root} has no chat template, which the prompted format needs; "
                "use --format completion"
            )
        self.source = source
        named_tokens = read_tokenizer_config(root).named_tokens
        self.variables = {"tools": None, "documents": None, **named_tokens, **variables}
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, "jinja2.ext.loopcontrols"],
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = FIXED_DATE.strftime
        try:
            self._template = environment.from_string(source)
            if variables and not allow_unused:
                _require_referenced(variables, environment.parse(source))
        except jinja2.TemplateError as error:
            raise GpiqaError(
                f"the chat template in {root} is invalid: {get_first_line(error)}"
            ) from error

    def render_turn(self, user_message: str) -> str:
        return self.render([{"role": "user", "content": user_message}])

    def render(self, messages: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        try:
            return self._template.render(
                self.variables, messages=messages, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # a template's expressions can raise anything
            raise GpiqaError(f"the chat template failed: {get_first_line(error)}") from error

    def render_continuation(self, messages: list[dict[str, str]]) -> str:
        """Render up to the end of the last message, as `continue_final_message` does."""
        *history, last_message = messages
        # The space after the sentinel shows whether the template trims trailing whitespace.
        marked_message = last_message | {"content": f"{last_message['content']}{_END_SENTINEL} "}
        text, sentinel, suffix = self.render([*history, marked_message], False).rpartition(
            _END_SENTINEL
        )
        if not sentinel:
            raise GpiqaError("the chat template omits the final message, so it can't be continued")
        return text if suffix.startswith(" ") else text.rstrip()
