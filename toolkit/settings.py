"""Every setting of `serve`, `plan` and `start_engine`.

A field here is at once a flag, a TOOLKIT_* variable, a keyword and a key under a recipe's `settings`. Its value
reaches the field of the same name in EngineConfig or ServerConfig. One with `repr=False` is never printed.
"""

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, field_validator

from engine.config import PAGE_SIZE, OutputHead, Quantization, SpeculativeAlgorithm
from engine.server.config import ReasoningParser, ServerConfig, ToolCallParser, spell_origin
from toolkit.schema import MIB, Size, Strict, validate

OTHER_FLAGS = {
    "model_path": ("--model",),
    "disable_cuda_graph": ("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph"),
    "cuda_graph_max_bs": ("--cuda-graph-max-bs-decode",),
    "speculative_draft_model_path": ("--speculative-draft-model",),
    "tp_size": ("--tensor-parallel-size", "--tp"),
    "dp_size": ("--data-parallel-size", "--dp"),
}
"""Further spellings, as SGLang's releases have them."""
SIZES = {"max_body_bytes", "memory", "reserve"}
CHECKPOINT_FORMATS = ("awq", "gptq", "fp8", "marlin", "compressed")
"""How the values of SGLang's --quantization begin where they name a format that we detect."""


class Settings(Strict):
    model_path: str | None = Field(default=None, min_length=1, description="A model's folder or hub name.")
    recipe: str | None = Field(default=None, description="A recipe's name or file. Default: detected.")
    board: str | None = Field(default=None, description="One of the recipe's boards. Default: detected.")
    revision: str | None = Field(default=None, description="The hub branch, tag or commit.")
    download_dir: str | None = Field(default=None, description="Where hub models are kept. Default: the hub's cache.")
    served_model_name: str | None = Field(
        default=None, description="The name that clients see. Default: the model path."
    )
    also: tuple[str, ...] = Field(
        default=(), description="MODEL or NAME=MODEL to serve too, within the same memory. Repeat it for more."
    )
    load_format: Literal["auto", "dummy"] = Field(default="auto", description="dummy makes random weights.")
    skip_tokenizer_init: bool = Field(default=False, description="Take and return token ids only.")
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = Field(
        default="auto", description="auto is float32 on a CPU; on a GPU, bfloat16 if the checkpoint is, else float16."
    )
    quantization: Quantization = Field(default="none", description="Shrink the weights as they load.")
    lora_paths: tuple[str, ...] = Field(
        default=(), description="NAME=PATH of a LoRA adapter that requests may choose. Repeat it for more."
    )
    disable_int8_arithmetic: bool = Field(
        default=False, description="Multiply quantised weights in 16 bits only: slower prefills, a little more exact."
    )
    output_head: OutputHead = Field(
        default="whole", description="split reads about half of a quantised model's head for a token, on a GPU."
    )
    kv_cache_dtype: Literal["auto", "int8"] = Field(default="auto", description="int8 nearly halves the KV cache.")
    speculative_num_draft_tokens: int = Field(
        default=0,
        ge=0,
        le=15,
        description="Guess up to this many tokens ahead; 0 is off. With NGRAM 7, with a drafter 3.",
    )
    speculative_algorithm: SpeculativeAlgorithm | None = Field(
        default=None, description="Guess from the context, or with a smaller model, an MTP layer or an EAGLE-3 head."
    )
    speculative_draft_model_path: str | None = Field(
        default=None, min_length=1, description="The drafter's folder or hub name. NEXTN's default is the model."
    )
    speculative_draft_vocab_size: int | None = Field(
        default=None, ge=1, description="Draft only the drafter's first so many tokens. Default: all; NEXTN 32768."
    )
    speculative_num_steps: int | None = Field(
        default=None, ge=1, le=15, description="A drafter's guesses, in place of speculative-num-draft-tokens."
    )

    host: str = Field(default="127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(default=30000, ge=0, le=65535, description="The port to listen on.")
    api_key: str | None = Field(
        default=None, min_length=1, repr=False, description="The key that clients must send. Safer in TOOLKIT_API_KEY."
    )
    allow_origin: tuple[str, ...] = Field(
        default=(), description="An origin whose pages may call the server from a browser, or *. Repeat it for more."
    )
    chat_template: str | None = Field(
        default=None, description="A Jinja file, chatml or qwen2-vl. Default: the model's."
    )
    tool_call_parser: ToolCallParser = Field(default="auto", description="How the model writes tool calls.")
    reasoning_parser: ReasoningParser = Field(default="auto", description="How the model marks its thinking.")
    incremental_streaming_output: bool = Field(default=False, description="/generate streams only what is new.")
    max_queued_requests: int = Field(
        default=ServerConfig.max_queued_requests, ge=0, description="More than this get a 503."
    )
    max_body_bytes: Size = Field(default=ServerConfig.max_body_bytes, gt=0, description="The largest request.")
    watchdog_timeout: float = Field(
        default=ServerConfig.watchdog_timeout, gt=0, description="Seconds that a step may take."
    )
    drain_timeout: float = Field(
        default=ServerConfig.drain_timeout, ge=0, description="Seconds to finish after SIGTERM."
    )
    log_requests: bool = Field(default=False, description="Log prompts and replies.")

    memory: Size | None = Field(default=None, description="The most that the process may use, such as 5GiB.")
    reserve: Size | None = Field(
        default=None, description="Memory to leave to other programs, such as 3GiB. Default: the recipe's."
    )
    mem_fraction_static: float | None = Field(
        default=None, gt=0, le=1, description="The share of free memory for weights and KV cache."
    )
    max_total_tokens: int | None = Field(default=None, ge=PAGE_SIZE, description="The most tokens in the KV cache.")
    context_length: int | None = Field(
        default=None, ge=2, description="The most tokens in one request. Default: the model's, or what fits."
    )
    max_running_requests: int = Field(default=16, ge=1, le=4096, description="Requests in one batch; the rest wait.")
    chunked_prefill_size: int = Field(default=512, description="Tokens in one step; -1 takes a whole context at once.")
    disable_radix_cache: bool = Field(default=False, description="Never reuse a prefix.")
    random_seed: int | None = Field(default=None, ge=0, lt=1 << 63, description="Seeds requests that have no seed.")

    max_pixels: int = Field(default=2048 * 2048, ge=1024, description="Larger pictures are scaled down to this area.")
    allowed_media_dir: tuple[str, ...] = Field(
        default=(), description="A folder whose files requests may name. Repeat it for more."
    )
    allowed_media_host: tuple[str, ...] = Field(
        default=(), description="A private host, address or network that URLs may point at. Repeat it for more."
    )

    runtime: Literal["auto", "driver", "torch"] = Field(
        default="auto", description="driver needs no torch. auto is the recipe's choice, or torch where it is needed."
    )
    kernel_pack: str | None = Field(
        default=None, description="A folder made by `toolkit build`. Default: from the cache."
    )
    disable_kernel_pack: bool = Field(
        default=False, description="Build and use no kernel pack: Triton and plain torch serve, more slowly."
    )
    disable_cuda_graph: bool = Field(default=False, description="Launch kernels one by one.")
    cuda_graph_max_bs: int | None = Field(
        default=None, ge=1, description="The largest batch under a CUDA graph. Default: max-running-requests."
    )
    sm_count: int | None = Field(
        default=None, ge=1, description="Use only this many multiprocessors, like a smaller GPU."
    )
    attention_backend: Literal["auto", "cuda", "triton", "flashinfer", "reference"] = Field(
        default="auto", description="Force the back end of attention alone. torch_native is reference."
    )
    tp_size: int = Field(default=1, ge=1, le=64, description="Split the model over this many GPUs.")

    # SGLang's launch lines carry these. A value that would change what we do is refused.
    dp_size: int = Field(default=1, description="Copies of the model. Only 1: start a server for each.")
    speculative_eagle_topk: int = Field(default=1, description="Guesses for each position. Only 1: no trees.")
    mm_attention_backend: Literal["auto"] = Field(default="auto", description="The recipe chooses.")
    schedule_policy: Literal["fcfs"] = Field(default="fcfs", description="By arrival, shifted by a request's priority.")
    max_prefill_tokens: int | None = Field(
        default=None, ge=1, description="No effect: chunked-prefill-size bounds a step."
    )
    trust_remote_code: bool = Field(default=False, description="No effect: a checkpoint's code is never run.")
    enable_lora: bool = Field(default=False, description="No effect: --lora-paths is enough.")
    enable_metrics: bool = Field(default=False, description="No effect: /metrics is always on.")
    enable_cache_report: bool = Field(default=False, description="No effect: usage always counts cached tokens.")
    sleep_on_idle: bool = Field(default=False, description="No effect: an idle engine always sleeps.")

    @field_validator("dp_size")
    @classmethod
    def _one_copy(cls, value: int) -> int:
        if value != 1:
            raise ValueError("A server holds one copy of the model. Give 1, and start a server for each copy")
        return value

    @field_validator("speculative_eagle_topk")
    @classmethod
    def _one_chain(cls, value: int) -> int:
        if value != 1:
            raise ValueError("Drafts form a chain, not a tree. Give 1, or leave it out")
        return value

    @field_validator("speculative_algorithm", mode="before")
    @classmethod
    def _algorithm_spellings(cls, value: object) -> object:
        return {"MTP": "NEXTN"}.get(value.upper(), value.upper()) if isinstance(value, str) else value

    @field_validator("dtype", mode="before")
    @classmethod
    def _dtype_spellings(cls, value: object) -> object:
        return {"half": "float16", "float": "float32"}.get(str(value), value)

    @field_validator("quantization", mode="before")
    @classmethod
    def _not_a_checkpoint_format(cls, value: object) -> object:
        if str(value).lower().startswith(CHECKPOINT_FORMATS):
            raise ValueError(
                "Leave it out: an AWQ, GPTQ, FP8 or compressed-tensors checkpoint is detected from its config.json."
                " To shrink a 16-bit model as it loads, give int8 or int4"
            )
        return value

    @field_validator("attention_backend", mode="before")
    @classmethod
    def _backend_spellings(cls, value: object) -> object:
        return "reference" if value == "torch_native" else value

    @field_validator("also", "lora_paths", "allowed_media_dir", "allowed_media_host", "allow_origin", mode="before")
    @classmethod
    def _one_or_several(cls, value: object) -> object:
        """A variable separates them with commas."""
        entries = value.split(",") if isinstance(value, str) else value
        if not isinstance(entries, list | tuple):
            return value
        if "" in entries:  # an unset shell variable would otherwise open the working directory
            raise ValueError("An entry is empty")
        return tuple(os.fspath(entry) if isinstance(entry, os.PathLike) else entry for entry in entries)

    @field_validator("allow_origin")
    @classmethod
    def _as_browsers_spell_them(cls, value: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(spell_origin, value))

    @field_validator("lora_paths")
    @classmethod
    def _named_adapters(cls, value: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r"[\w.-]+=.+", entry) for entry in value):
            raise ValueError("Give NAME=PATH, with only letters, digits, dots and dashes in the name")
        if len({entry.partition("=")[0] for entry in value}) < len(value):
            raise ValueError("Two adapters have the same name")
        return value

    @field_validator("memory")
    @classmethod
    def _memory_has_a_unit(cls, value: int | None) -> int | None:
        if value is not None and value < MIB:
            raise ValueError("Give a size with its unit, such as 5GiB")
        return value

    @field_validator("chunked_prefill_size")
    @classmethod
    def _chunk_is_usable(cls, value: int) -> int:
        if value < 1 and value != -1:
            raise ValueError("Give a number of tokens, or -1")
        return value

    def given(self) -> dict[str, Any]:
        """The values that somebody chose, as opposed to defaults."""
        values = {name: value for name, value in self if name in self.model_fields_set and value is not None}
        # These are read again, and then a small size would be refused for having no unit.
        small_sizes = {name for name in SIZES & values.keys() if 0 < values[name] < MIB}
        return values | {name: f"{values[name]}B" for name in small_sizes}

    def printable(self) -> dict[str, Any]:
        return {name: value for name, value in self if value is not None and Settings.model_fields[name].repr}

    def over(self, *lower: "Settings") -> "Settings":
        """These settings, with their gaps filled from each of the others in turn."""
        values: dict[str, Any] = {}
        for layer in reversed((self, *lower)):
            values |= layer.given()
        return Settings.model_validate(values)

    def fields_of(self, config: type[Any]) -> dict[str, Any]:
        """The values that a config dataclass has fields for."""
        names = {field.name for field in dataclasses.fields(config)}
        return {name: value for name, value in self if name in names and value is not None}

    def as_flags(self) -> list[str]:
        """The command line that gives these values, less any secrets."""
        flags = []
        for name, value in self.given().items():
            if Settings.model_fields[name].repr:
                prefix = "no_" if value is False else ""
                items = value if isinstance(value, list | tuple) else [value]
                for item in items:
                    flags += [flag(prefix + name)] if isinstance(item, bool) else [flag(name), str(item)]
        return flags


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_settings(values: Mapping[str, Any]) -> Settings:
    """What the user asked for: flags or keywords first, then TOOLKIT_* variables."""
    values = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in values.items()}
    given = {name: value for name, value in values.items() if value is not None or name not in Settings.model_fields}
    layers = [validate(Settings, given, "Settings")]
    for name in Settings.model_fields.keys() - given.keys():
        if text := os.environ.get(variable := f"TOOLKIT_{name.upper()}"):
            layers.append(validate(Settings, {name: text}, variable))
    return Settings.over(*layers)
