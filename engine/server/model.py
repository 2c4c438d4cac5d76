"""A served model: its engine, and how chats with it are worded and read."""

import logging
from typing import Literal

from engine.api import Engine
from engine.errors import RequestError
from engine.server.config import ServerConfig
from engine.text import reasoning
from engine.text.dialect import Dialect
from engine.text.template import load_template

log = logging.getLogger(__name__)

Task = Literal["generation", "embedding", "transcription"]
_ROUTES = {"embedding": "/v1/embeddings", "transcription": "/v1/audio/transcriptions"}


class Model:
    def __init__(self, engine: Engine, config: ServerConfig) -> None:
        self.engine = engine
        self.name = engine.config.served_model_name
        self.template = load_template(engine.tokenizer, config.chat_template) if engine.tokenizer else None
        self.thoughts = reasoning.PARSERS.get(config.reasoning_parser)
        """None if the model does not think aloud."""
        self.always_thinks = config.reasoning_parser == "deepseek-r1"
        """Early R1 templates leave the opening tag to the model, which often skips it."""
        if self.template is None:
            return
        if engine.intake.placer and self.task == "generation":
            engine.intake.placer.warn_unless_shown(self.template)
        self.thoughts = self.thoughts or reasoning.detect(self.template)
        self._plain = self._with_tools = Dialect(self.template, config.tool_call_parser)
        if self.template.for_tools:
            self._with_tools = Dialect(self.template.for_tools, config.tool_call_parser, meant_for_tools=True)
        if self._with_tools.form is None:
            log.warning(
                "The chat template of %s has an unknown format for tool calls, so they will come as plain text "
                "unless tool_choice demands one. If the model writes a known format, name it with --tool-call-parser.",
                self.name,
            )

    @property
    def task(self) -> Task:
        spec = self.engine.core.spec
        if spec.generates:
            return "generation"
        return "embedding" if spec.vector_size else "transcription"

    @property
    def calls_tools(self) -> bool:
        return self.template is not None and self._with_tools.form is not None

    def dialect(self, with_tools: bool) -> Dialect:
        if self.task != "generation":
            raise RequestError(f"{self.name} does not chat. Use {_ROUTES[self.task]}.", "model")
        self.engine.intake.need_tokenizer("messages")
        if self.template is None:
            cause = "This model has no chat template. Use /v1/completions, or start the server with --chat-template."
            raise RequestError(cause, "messages")
        return self._with_tools if with_tools else self._plain
