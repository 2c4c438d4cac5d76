"""A checkpoint's files. Only this module knows what Hugging Face names them, and which of two takes precedence."""

import json
import logging
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import yaml

from engine.errors import OutpostError

log = logging.getLogger(__name__)

CONFIG = "config.json"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
GENERATION_CONFIG, PREPROCESSOR_CONFIG = "generation_config.json", "preprocessor_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
PICKLE, PICKLE_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
GGUF_LISTING = "gguf_tensors.json"
"""Ours: where each tensor is in the GGUF files beside it."""
WHOLE_MODELS = (GGUF_LISTING, WEIGHTS, INDEX, PICKLE, PICKLE_INDEX)
"""A folder with one of these has a model's weights. The first that it has holds."""
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS, ADAPTER_PICKLE = "adapter_model.safetensors", "adapter_model.bin"
ORIGINAL_NORMS = "original_norms.json"
"""Ours: the weights of norms as they were before `toolkit quantize` rescaled them."""
MODELOPT_CONFIG = "hf_quant_config.json"
MODULES, POOLING_CONFIG = "modules.json", "1_Pooling/config.json"
SENTENCE_SETTINGS = ("sentence_bert_config.json", "config_sentence_transformers.json")
"""These four are sentence-transformers'."""
BUNDLED_POOLING_CONFIG = "pooling_config.json"
"""Ours, for bundles and mounted snapshots: a bundle of format 1 has no subfolders."""
DESCRIPTIONS = (CONFIG, INDEX, MODELOPT_CONFIG, ADAPTER_CONFIG, MODULES, POOLING_CONFIG, *SENTENCE_SETTINGS)
"""All that a plan needs."""
FURTHER_TEMPLATES = "additional_chat_templates/*.jinja"
SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "tiktoken.model", "README.md"]
"""Patterns for all that a checkpoint needs beside its weights."""
AGAIN = "Download or save the model again."

_HEADER_LENGTH_BYTES = 8
_SAVED_TOGETHER = (
    {TOKENIZER, "tokenizer.model", "tiktoken.model", "vocab.json", "merges.txt"},
    {TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json"},
)


@dataclass(frozen=True)
class TensorEntry:
    """Where a tensor's bytes are. `name` and `dtype` are spelled as in the file."""

    name: str
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]


class CheckpointFiles:
    """The source of a checkpoint's config, side files and tensors. A side file that is absent reads as empty."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.config_path = self.folder / CONFIG
        self.generation_path = self.folder / GENERATION_CONFIG
        self.tokenizer_path = self.folder / TOKENIZER
        self.sentencepiece_path = self.folder / "tokenizer.model"
        self.tiktoken_path = self.folder / "tiktoken.model"
        self.template_path = self.folder / "chat_template.jinja"
        self.tools_template_path = self.folder / "additional_chat_templates" / "tool_use.jinja"
        self.card_path = self.folder / "README.md"
        self._tokenizer_config_path = self.folder / TOKENIZER_CONFIG

    def config(self) -> dict[str, Any]:
        config = read_json(self.config_path)
        if "quantization_config" not in config and (modelopt := _read_optional(self.folder / MODELOPT_CONFIG)):
            config["quantization_config"] = {"quant_method": "modelopt", **modelopt}
        return config

    def adapter_config(self) -> dict[str, Any]:
        return _read_optional(self.folder / ADAPTER_CONFIG)

    def has_adapter(self) -> bool:
        return (self.folder / ADAPTER_CONFIG).exists()

    def adapter_tensors(self) -> list[TensorEntry]:
        return _list_tensors(self.folder / ADAPTER_WEIGHTS)

    def original_norms(self) -> dict[str, Any]:
        return _read_optional(self.folder / ORIGINAL_NORMS)

    def gguf_listing(self) -> dict[str, Any]:
        return _read_optional(self.folder / GGUF_LISTING)

    def modules(self) -> list[dict[str, Any]]:
        path = self.folder / MODULES
        modules = _parse_json(path) if path.exists() else []
        if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
            raise OutpostError(f"{path} does not hold a list of modules.", AGAIN)
        return modules

    def pooling_config(self, subfolder: str) -> dict[str, Any]:
        bundled = self.folder / BUNDLED_POOLING_CONFIG
        return read_json(bundled if bundled.exists() else self.folder / subfolder / CONFIG)

    def sentence_settings(self) -> dict[str, Any]:
        of_encoder, of_whole = (_read_optional(self.folder / name) for name in SENTENCE_SETTINGS)
        return of_encoder | of_whole

    def generation_defaults(self) -> dict[str, Any]:
        return _read_optional(self.generation_path)

    def processor(self, kind: Literal["image", "video"]) -> dict[str, Any]:
        """The settings of one processor, from either place where they are kept."""
        settings = _read_optional(self.folder / "processor_config.json").get(f"{kind}_processor")
        if not settings:
            own_file = PREPROCESSOR_CONFIG if kind == "image" else "video_preprocessor_config.json"
            settings = _read_optional(self.folder / own_file)
        return {key: value for key, value in settings.items() if value is not None}

    def tokenizer_config(self) -> dict[str, Any]:
        """Before it listed the added tokens itself, two other files did, and their word held."""
        config = _read_optional(self._tokenizer_config_path)
        named = _read_optional(self.folder / "special_tokens_map.json")
        if "added_tokens_decoder" in config:
            return named | config
        added = _read_optional(self.folder / "added_tokens.json")
        config |= named
        marked = [value for name, value in config.items() if name.endswith("_token")]
        marked += config.get("additional_special_tokens") or []
        special = [each.get("content") if isinstance(each, dict) else each for each in marked]
        tokens = {str(index): {"content": text, "special": text in special} for text, index in added.items()}
        return config | {"added_tokens_decoder": tokens} if tokens else config

    def processor_template(self) -> dict[str, Any]:
        """Holds a `chat_template`, as the tokenizer's config does."""
        return _read_optional(self.folder / "chat_template.json")

    def chat_marks(self) -> dict[str, Any]:
        """The template and the end token, of which None is what the folder does not state."""
        config = self.tokenizer_config() | self.processor_template()
        template, end = config.get("chat_template"), config.get("eos_token")
        if self.template_path.exists():
            template = self.template_path.read_text("utf-8-sig", "replace")
        elif isinstance(template, list):
            template = next((each["template"] for each in template if each["name"] == "default"), None)
        return {"chat template": template, "end token": end.get("content") if isinstance(end, dict) else end}

    def has_vocabulary(self) -> bool:
        forms = (self.tokenizer_path, self.sentencepiece_path, self.tiktoken_path, self.folder / "vocab.json")
        return any(path.exists() for path in forms)

    def has_tokenizer(self) -> bool:
        return self._tokenizer_config_path.exists() and self.has_vocabulary()

    def card(self) -> dict[str, Any]:
        """The header of the model's card."""
        if not self.card_path.is_file():
            return {}
        text = self.card_path.read_text("utf-8-sig", "replace").lstrip()
        if not text.startswith("---"):
            return {}
        try:
            facts = yaml.safe_load(text.partition("\n---")[0])
        except (yaml.YAMLError, ValueError) as error:  # YAML raises the second for a date that does not exist.
            log.warning("The model card cannot be read: %s", error)
            return {}
        return facts if isinstance(facts, dict) else {}

    def shards(self) -> list[str]:
        """The names of the weight files as published, whether or not they are here."""
        if listing := self.gguf_listing():
            return list(listing["sizes"])
        if (self.folder / WEIGHTS).exists() or not (self.folder / INDEX).exists():
            return [WEIGHTS]
        return shard_names(self.folder / INDEX)

    def missing_shards(self) -> list[str]:
        return [name for name in self.shards() if not (self.folder / name).exists()]

    def check_shards(self) -> None:
        """Once any of them is here, all must be, and whole."""
        if self.missing_shards() != self.shards() and find_spec("safetensors"):
            self.tensors()

    def stored_bytes(self) -> int | None:
        """The size of the weights as published, if the files or their index tell."""
        if not self.missing_shards():
            return sum((self.folder / name).stat().st_size for name in self.shards())
        size = self._index().get("metadata", {}).get("total_size") or sum(self.gguf_listing().get("sizes", {}).values())
        return int(size) if size else None

    def tensors(self) -> list[TensorEntry]:
        if listing := self.gguf_listing():
            return [
                TensorEntry(name, self.folder / file, offset, dtype, tuple(shape))
                for name, file, offset, dtype, shape in listing["tensors"]
            ]
        if (self.folder / WEIGHTS).exists():
            return _list_tensors(self.folder / WEIGHTS)
        if (self.folder / INDEX).exists():
            return [tensor for name in self.shards() for tensor in _list_tensors(self.folder / name)]
        raise OutpostError(
            f"{self.folder} holds neither {WEIGHTS} nor an index of shards.",
            "Put the model's weights there, or pass --load-format dummy for random ones.",
        )

    def tensor_names(self) -> list[str] | None:
        """The index tells them before any shard is here. None if nothing does: `tensors` then says why."""
        try:
            if (self.folder / WEIGHTS).exists() or (self.folder / GGUF_LISTING).exists():
                return [tensor.name for tensor in self.tensors()]
            return list(read_json(self.folder / INDEX).get("weight_map", {}))
        except OutpostError:
            return None

    def _index(self) -> dict[str, Any]:
        return _read_optional(self.folder / INDEX)


def shard_names(index: Path) -> list[str]:
    places = read_json(index).get("weight_map", {})
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise OutpostError(f"{index} does not say which file holds each tensor.", AGAIN)
    return sorted(set(places.values()))


def nested_files(folder: Path) -> dict[str, Path]:
    """What is read from a checkpoint's subfolders, by its name in a bundle or a mounted snapshot."""
    nested = {str(path.relative_to(folder)): path for path in sorted(folder.glob(FURTHER_TEMPLATES))}
    if (pooling := folder / POOLING_CONFIG).exists():
        nested[BUNDLED_POOLING_CONFIG] = pooling
    return nested


def with_adapter(base: Path, adapter: dict[str, Path]) -> dict[str, Path]:
    """The files of an adapter and its base, by name. A tokenizer or template that was saved with the adapter holds."""
    inherited = {path.name: path for path in base.iterdir()}
    replaced = {name for group in _SAVED_TOGETHER if group & adapter.keys() for name in group}
    if adapter.keys() & {"chat_template.json", "chat_template.jinja"} or (
        TOKENIZER_CONFIG in adapter and read_json(adapter[TOKENIZER_CONFIG]).get("chat_template")
    ):
        replaced |= {"chat_template.jinja", "additional_chat_templates"}
    own = {name: path for name, path in adapter.items() if name != CONFIG}  # The base's describes the base's weights.
    return {name: path for name, path in inherited.items() if name not in replaced} | own


def read_json(path: Path) -> dict[str, Any]:
    """One of a checkpoint's JSON files."""
    content = _parse_json(path)
    if not isinstance(content, dict):
        raise OutpostError(f"{path} does not hold a JSON object.", AGAIN)
    return content


def _parse_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise OutpostError(f"Cannot read {path}: {error}", f"Check the path and the file. Or: {AGAIN}") from error


def _read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _list_tensors(path: Path) -> list[TensorEntry]:
    """The safetensors library checks the file, but does not tell where in it each tensor is."""
    from safetensors import SafetensorError, safe_open  # A host that only runs containers lacks it.

    try:
        with safe_open(path, "numpy", backend="pread"), path.open("rb") as file:
            header_length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
            header = json.loads(file.read(header_length))
            data_start = file.tell()
    except (OSError, SafetensorError) as error:
        fix = f"{AGAIN} In a clone of its repository, run: git lfs pull"
        raise OutpostError(f"{path} is missing, cut short or damaged: {error}", fix) from error
    header.pop("__metadata__", None)
    return [
        TensorEntry(name, path, data_start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
    ]
