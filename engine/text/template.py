"""Chat templates, rendered as transformers renders them."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from engine.errors import OutpostError, RequestError
from engine.paths import expanded
from engine.specs.files import read_json
from engine.text.tokenizer import Tokenizer

Message = dict[str, Any]
"""Its content is a list of parts: {"type": "text", "text": ...}, or only a type: image, video or audio.

A template that wants them gets {"type": "thinking", "thinking": ...} too.
"""

_CHATML = """\
{%- if default_system and messages[0].role != 'system' %}
{{- '<|im_start|>system\n' + default_system + '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\n' }}
{%- for part in message.content %}
{{- part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}
{%- endfor %}
{{- '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}"""
_DEEPSEEK_VL2 = """\
{{- bos_token }}
{%- for message in messages %}
{%- set text = message.content | trim %}
{%- if message.role == 'user' %}
{{- '<|User|>: ' + text + '\n\n' }}
{%- elif message.role == 'assistant' %}
{{- '<|Assistant|>:' + text + eos_token }}
{%- elif message.role == 'system' and text %}
{{- text + '\n\n' }}
{%- endif %}
{%- endfor %}
{{- '<|Assistant|>:' if add_generation_prompt }}"""
BUILT_IN = {"chatml": _CHATML, "qwen2-vl": "{% set default_system = 'You are a helpful assistant.' %}" + _CHATML}
_UNPUBLISHED = {"deepseek_vl_v2": _DEEPSEEK_VL2}
"""For the families that word a chat in their code, and come with no template."""

_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_RESERVED = ("messages", "tools", "add_generation_prompt")


def load_template(tokenizer: Tokenizer, choice: str | None = None) -> "ChatTemplate | None":
    """The template that `choice` names (built in, or a file), else the model's own if it has one."""
    own_file = tokenizer.files.template_path
    source: Any
    if choice or own_file.exists():
        source = read_template(choice or str(own_file))
        if isinstance(source, str) and choice and not source.strip():
            raise OutpostError(f"The chat template {choice} is empty.", "Give --chat-template a Jinja file.")
    else:
        # A vision model's processor has its own template, which is the one that knows about pictures.
        source = (tokenizer.config | tokenizer.files.processor_template()).get("chat_template")
    if not source and tokenizer.files.config_path.exists():
        source = _UNPUBLISHED.get(tokenizer.files.config().get("model_type", ""))
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}
    named = source if isinstance(source, dict) else {"default": source}
    tools_file = tokenizer.files.tools_template_path
    for_tools = read_template(str(tools_file)) if tools_file.exists() and not choice else named.get("tool_use")
    if not (default := named.get("default") or for_tools):
        return None
    return ChatTemplate(default, tokenizer.named_tokens, for_tools)


def read_template(name: str) -> Any:
    """A built-in template's source, or a file's. A JSON file may hold a list of named ones."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    path = expanded(name)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        fix = f"Give --chat-template a Jinja file, or one of: {', '.join(BUILT_IN)}."
        raise OutpostError(f"Cannot read the chat template {path}: {error}", fix) from error
    if path.suffix != ".json":
        return text
    if not (source := read_json(path).get("chat_template")):
        raise OutpostError(f"{path} has no chat_template key.", "Give --chat-template a Jinja file.")
    return source


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str], for_tools: str | None = None) -> None:
        self.source = source
        self.for_tools: ChatTemplate | None = ChatTemplate(for_tools, named_tokens) if for_tools else None
        """The one named `tool_use`, which takes this one's place when there are tools."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        environment.globals |= named_tokens
        try:
            # The `generation` tag only marks text for training; `with` is a block that does nothing either.
            self._template = environment.from_string(_GENERATION_TAG.sub(r"\1\2with\3", source))
        except jinja2.TemplateSyntaxError as error:
            cause = f"The chat template has an error on line {error.lineno}: {error}"
            raise OutpostError(cause, "Correct it, or name another with --chat-template.") from error
        self._takes_strings = self._shows_a_string()

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        for name in _RESERVED:
            if name in (variables or {}):
                raise RequestError(f"chat_template_kwargs may not set {name}.", "chat_template_kwargs")
        given = zip(_RESERVED, ([self._shape(each) for each in messages], tools, add_generation_prompt), strict=True)
        try:
            return self._template.render({**(variables or {}), **dict(given)})
        except Exception as error:  # A template is a program, and the caller's messages can make it raise anything.
            raise RequestError(f"The model's chat template refused the messages: {error}", "messages") from error

    def _shape(self, message: Message) -> Message:
        parts = message["content"]
        if any(part["type"] != "text" for part in parts):
            return message
        text = "".join(part["text"] for part in parts)
        return message | {"content": text if self._takes_strings else [{"type": "text", "text": text}]}

    def _shows_a_string(self) -> bool:
        """Most templates want text as a string. Those that want a list of parts drop a string, or fail on it."""
        try:
            return "probe text" in self._template.render(messages=[{"role": "user", "content": "probe text"}], tools=[])
        except (jinja2.TemplateError, TypeError):
            return "['text']" not in self.source and ".text" not in self.source


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
