"""`/v1/chat/completions`, which is also the one path that the other chat protocols are translated onto."""

from dataclasses import dataclass, replace

from engine.errors import RequestError
from engine.frontend.generate import Result
from engine.frontend.query import Query, new_id
from engine.frontend.reply import Delta, Reply
from engine.scheduling.request import TokenLogprob
from engine.server.completions import OpenAICall, ending
from engine.server.conversation import Conversation
from engine.server.openai_schema import AllowedTools, ChatBody, Tool
from engine.server.service import Service
from engine.text.call_grammar import calls_grammar, calls_or_answer
from engine.text.grammar import Grammar
from engine.text.history import PLAIN_ID_LENGTH
from engine.text.notations import Functions
from engine.text.reasoning import ReasoningSplitter, Thought
from engine.text.tools import QWEN, ToolCall, ToolFormat, ToolParser


@dataclass
class _Progress:
    """How far one choice has been read."""

    splitter: ReasoningSplitter | None
    parser: ToolParser | None
    begun: bool = False
    calls: int = 0


class Chat(OpenAICall):
    def __init__(self, service: Service, body: ChatBody) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(service.model(body.model, pictures=body.has_pictures), body, "chatcmpl", kind)
        self._body = body
        self._tokenizer = self.model.engine.intake.need_tokenizer("messages")
        offered, functions, must_call = _choose_tools(body)
        conversation = Conversation(self.model, body, offered)
        self._dialect = conversation.dialect

        form, grammar = self._constrain(functions, must_call)
        if grammar and grammar.kind == "lark" and not must_call and conversation.has_begun_json:
            cause = "A reply in a format is a whole value, and cannot finish the one that the last message begins."
            raise RequestError(f"{cause} Leave that beginning out, or the format.", "messages")
        if form and grammar:
            form = form.exact()
        thought = self._thought(conversation.prompt, constrained=bool(grammar or body.answers))
        if grammar and thought:
            grammar = replace(grammar, thought=thought)
        self._progress = [
            _Progress(
                ReasoningSplitter(thought) if thought and body.separate_reasoning else None,
                ToolParser(form, functions) if form else None,
            )
            for _ in range(body.n)
        ]

        limit_field = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
        sampling = body.sampling(max_new_tokens=getattr(body, limit_field))
        tags = form.tags if form else set()
        if thought:
            tags |= {thought.form.opening, thought.form.closing}
        self.queries = [
            Query(
                conversation.prompt,
                sampling,
                handling=body,
                images=tuple(conversation.images),
                videos=tuple(conversation.videos),
                audios=tuple(conversation.audios),
                grammar=grammar,
                thought=thought,
                tags=frozenset(tags),
                answers=tuple(body.answers or ()),
                id=self.id,
                stream=body.stream,
                add_special_tokens=False,
                logprobs=body.top_logprobs if body.logprobs else None,
                field="messages",
                limit_field=limit_field,
            )
        ]

    def _constrain(self, functions: Functions, must_call: bool) -> tuple[ToolFormat | None, Grammar | None]:
        """The format in which calls may come, and the reply's grammar."""
        answer, form = self._body.constraint(), self._dialect.form
        several = self._body.parallel_tool_calls and not isinstance(self._body.tool_choice, Tool)
        if must_call:
            form = form or QWEN  # Under a grammar, any format will do.
            return form, calls_grammar(functions, form, self._tokenizer, several)
        if not functions or form is None:
            return None, answer
        if answer is None:
            return form, None
        if answer.kind == "lark":
            return form, calls_or_answer(functions, form, self._tokenizer, several, answer)
        return None, answer

    def _thought(self, prompt: str, constrained: bool) -> Thought | None:
        if (form := self.model.thoughts) is None:
            return None
        if not constrained:
            return Thought(form, form.is_open(prompt) or self.model.always_thinks)
        # A grammar can wait for the end of a thought only if that is a token.
        return Thought(form, form.is_open(prompt) and self._tokenizer.token_id(form.closing) is not None)

    def choice(self, reply: Reply, delta: Delta) -> Result | None:
        progress, last = self._progress[reply.index], delta.finish is not None
        reasoning, content = progress.splitter.push(delta.text, last) if progress.splitter else ("", delta.text)
        content, calls = progress.parser.push(content, last) if progress.parser else (content, [])
        if progress.parser and progress.splitter and progress.splitter.thinking and self._ends_its_turn(delta):
            # Small models go straight from a thought to their calls, and forget to close it.
            calls = progress.parser.calls_that_end(reply.total.text)
        if not self._body.parallel_tool_calls:
            calls = calls[: 1 - progress.calls]

        message: Result = {} if progress.begun else {"role": "assistant", "content": None if calls else ""}
        if content:
            message["content"] = content
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [self._call(call, progress.calls + index) for index, call in enumerate(calls)]
        progress.begun = True
        progress.calls += len(calls)
        if not (message or last or delta.logprobs):
            return None

        logprobs = {"content": [self._scored(each) for each in delta.logprobs]} if self._body.logprobs else None
        choice = ending(reply, delta) | {"delta" if self._body.stream else "message": message, "logprobs": logprobs}
        if progress.calls and choice["finish_reason"] == "stop":
            choice["finish_reason"] = "tool_calls"
        return choice

    def _ends_its_turn(self, delta: Delta) -> bool:
        return delta.finish is not None and delta.finish.matched in self.model.engine.intake.end_tokens

    def _call(self, call: ToolCall, index: int) -> Result:
        call_id = new_id()[:PLAIN_ID_LENGTH] if self._dialect.needs_plain_ids else f"call_{new_id()[:24]}"
        function = {"name": call.name, "arguments": call.arguments}
        return {"index": index, "id": call_id, "type": "function", "function": function}

    def _scored(self, score: TokenLogprob) -> Result:
        return self._token(score.token, score.logprob) | {"top_logprobs": [self._token(*each) for each in score.top]}

    def _token(self, token: int, logprob: float) -> Result:
        spelling = self._tokenizer.token_bytes(token)
        return {"token": spelling.decode(errors="replace"), "logprob": logprob, "bytes": list(spelling)}


def _choose_tools(body: ChatBody) -> tuple[list[Tool], Functions, bool]:
    """The tools that the model is shown, the functions that it may call, and whether it must call one."""
    choice = body.tool_choice
    if choice == "none":
        return [], {}, False
    functions = {tool.function.name: tool.function.parameters for tool in body.tools}
    if isinstance(choice, str):
        names, must_call = list(functions), choice == "required"
    elif isinstance(choice, AllowedTools):
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        must_call = choice.allowed_tools.mode == "required"
    else:
        names, must_call = [choice.function.name], True
    if not functions.keys() >= set(names) or (must_call and not names):
        raise RequestError("tool_choice asks for a function that is not among the tools.", "tool_choice")
    # With no grammar to stop it, a model calls whatever it is shown.
    offered = [tool for tool in body.tools if must_call or tool.function.name in names]
    return offered, {name: functions[name] for name in names}, must_call
