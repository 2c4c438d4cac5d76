"""Builds InternLM2's tokenizer from its SentencePiece model, in place of the code that comes with the checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import sentencepiece
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

SPACE = "\u2581"


def from_pieces(path: Path, config: Mapping[str, Any]) -> Tokenizer:
    """`config` is tokenizer_config.json, whose added tokens take over the ids of unused pieces."""
    model = sentencepiece.SentencePieceProcessor(model_file=str(path))
    added = {int(key): token for key, token in config.get("added_tokens_decoder", {}).items() if int(key) < len(model)}
    pieces = [added[index]["content"] if index in added else model.id_to_piece(index) for index in range(len(model))]
    ids = {piece: index for index, piece in enumerate(pieces)}
    # SentencePiece joins the neighbours that make the piece with the highest score.
    ranked = sorted((piece for piece in pieces if ids[piece] not in added), key=lambda p: -model.get_score(ids[p]))
    halves = ((piece[:cut], piece[cut:]) for piece in ranked for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=pieces[model.unk_id()], byte_fallback=True))
    prefixed = model.encode("a", out_type=str)[0].startswith(SPACE)
    prefix = [normalizers.Prepend(SPACE)] if prefixed else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", int(prefixed))]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_tokens(
        [AddedToken(each["content"], special=each["special"], normalized=False) for each in added.values()]
    )
    if config.get("add_bos_token", True):
        first = pieces[model.bos_id()]
        tokenizer.post_processor = processors.TemplateProcessing(f"{first} $A", special_tokens=[(first, ids[first])])
    return tokenizer
