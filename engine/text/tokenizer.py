"""A checkpoint's tokenizer. It is read with `tokenizers` alone, since importing transformers takes seconds."""

import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tokenizers

from engine.errors import OutpostError
from engine.specs.files import CheckpointFiles
from engine.text.ranks import from_ranks

_INTERNLM2, _MOONSHOT = _REBUILT = ("InternLM2", "TikTokenTokenizer")
"""How the names begin of tokenizers that come as code, and are rebuilt here from their vocabularies."""
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

# Byte-level vocabularies write a printable byte as itself, and number the others from U+0100.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTES = {chr(256 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte): byte for byte in range(256)}


class Tokenizer:
    def __init__(self, folder: str | Path) -> None:
        self.files = CheckpointFiles(folder)
        self.config = self.files.tokenizer_config()
        self.backend = _load(self.files, self.config)
        self.backend.no_truncation()
        self.backend.no_padding()
        # Some checkpoints list their added tokens only in the config.
        for _, token in sorted((int(key), token) for key, token in self.config.get("added_tokens_decoder", {}).items()):
            if self.backend.token_to_id(token["content"]) is None:
                flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
                self.backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
        self.special_ids = {token for token, each in self.backend.get_added_tokens_decoder().items() if each.special}
        self.named_tokens: dict[str, str] = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in self.config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        """Such as `bos_token` and `eos_token`, which chat templates use."""

    def token_id(self, token: str) -> int | None:
        found: int | None = self.backend.token_to_id(token)
        return found

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Only the batch form lets go of the GIL, which the engine thread needs meanwhile.
        ids: list[int] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        text: str = self.backend.decode(ids, skip_special_tokens)
        return text

    def decode_long(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        """Lets go of the GIL, which would cost a short text more than it saves."""
        text: str = self.backend.decode_batch([ids], skip_special_tokens)[0]
        return text

    def token_bytes(self, token: int) -> bytes:
        """What one token adds to a text, which may be part of a character."""
        text, piece = self.decode([token]), self.backend.id_to_token(token) or ""
        if "\ufffd" not in text:
            return (" " + text if piece.startswith("\u2581") and len(text) < len(piece) else text).encode()
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return bytes(_BYTES[char] for char in piece) if _BYTES.keys() >= set(piece) else text.encode()


def needs_transformers(files: CheckpointFiles) -> bool:
    """Whether the tokenizer is in an older form, which only transformers converts."""
    kind = files.tokenizer_config().get("tokenizer_class") or ""
    return files.has_vocabulary() and not files.tokenizer_path.exists() and not kind.startswith(_REBUILT)


def _load(files: CheckpointFiles, config: dict[str, Any]) -> Any:
    folder, path = files.folder, files.tokenizer_path
    fix = "Download it again, save the tokenizer there with save_pretrained, or send ids with --skip-tokenizer-init."
    if not files.has_vocabulary():
        raise OutpostError(f"{folder} holds no tokenizer.", fix)
    kind = config.get("tokenizer_class") or ""
    if not path.exists() and "AutoTokenizer" in config.get("auto_map", ()) and not kind.startswith(_REBUILT):
        cause = f"The tokenizer in {folder} is code that comes with the checkpoint ({kind}), which is never run."
        raise OutpostError(cause, "Put a tokenizer.json there, or pass token ids with --skip-tokenizer-init.")
    if needs_transformers(files) and find_spec("transformers") is None:
        cause = f"{folder} has no tokenizer.json, and making one from its other files takes transformers."
        raise OutpostError(cause, "Put a tokenizer.json there, or run: pip install transformers. That needs no torch.")
    try:
        if path.exists():
            return tokenizers.Tokenizer.from_file(str(path))
        if kind.startswith(_MOONSHOT):
            return from_ranks(files.tiktoken_path, config, {byte: letter for letter, byte in _BYTES.items()})
        if kind.startswith(_INTERNLM2):
            from engine.text.pieces import from_pieces

            return from_pieces(files.sentencepiece_path, config)
        from transformers import AutoTokenizer

        converted: Any = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        return converted.backend_tokenizer
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise OutpostError(f"Cannot read the tokenizer in {folder}: {error}", fix) from error
