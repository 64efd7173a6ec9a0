"""Chat templates, rendered in Jinja's sandbox with what transformers gives them."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from anyshape.archive.fields import malformed, shown
from anyshape.errors import ArgumentError


class ChatTemplates:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self._sources, self._special_tokens = sources, special_tokens
        self._compiled: dict[str, Template] = {}

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        for at, message in enumerate(messages):
            if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
                fix = 'write it as {"role": "user", "content": "Hello"}'
                raise ArgumentError(f"messages[{at}] must be a dict with a role, not {reprlib.repr(message)}", fix=fix)
        # A template tests whether a field is defined, so one that is None must be absent.
        plain = [{key: value for key, value in message.items() if value is not None} for message in messages]
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
        context = {**self._special_tokens, **defaults, **variables, "messages": plain}
        template = self._template("tool_use" if context["tools"] and "tool_use" in self._sources else "default")
        try:
            return template.render(context)
        except SecurityError as error:
            raise malformed(f"its chat template tries to leave the sandbox: {_said(error)}") from None
        except Exception as error:
            raise ArgumentError(f"the chat template does not accept these messages: {_said(error)}") from None

    def _template(self, name: str) -> Template:
        if name not in self._sources:
            raise ArgumentError("none of this file's chat templates is the default", fix="pass a string")
        if name not in self._compiled:
            try:
                self._compiled[name] = _environment().from_string(self._sources[name])
            except Exception as error:
                raise malformed(f"its chat template cannot be read: {_said(error)}") from None
        return self._compiled[name]


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders them."""

    tags = {"generation"}  # noqa: RUF012  (Jinja reads it from the class.)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _environment() -> ImmutableSandboxedEnvironment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json  # Jinja's own escapes HTML, and sorts the keys.
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return environment


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: object) -> NoReturn:
    raise ValueError(message)


def _said(error: Exception) -> str:
    return shown(str(error)[:500] or type(error).__name__, "the error")
