"""CLIP's vectors. These run on the engine thread.

To the rest of the engine, CLIP is a decoder with no layers, which holds the table of tokens and the last norm's weight.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.errors import RequestError
from engine.media.items import Item
from engine.media.prompt import Piece
from engine.models.tower import activate, normalise
from engine.models.tower_weights import LayerNorm
from engine.models.weights import Weights
from engine.ops.interface import Linear
from engine.ops.packed import Packed
from engine.runtime.runner import Runner
from engine.scheduling.request import Finish


def picture_vector(runner: Runner, item: Item) -> list[float]:
    assert runner.encoder
    ((_, features),) = runner.encoder.features([Piece(0, 1, item.digest, item.pieces[0], item.forms[0])])
    if isinstance(features, Finish):
        raise RequestError(features.message or "", status=features.status or 500)
    return _unit(features[0])[0]


def text_vectors(runner: Runner, texts: Sequence[list[int]]) -> list[list[float]]:
    """The vector of each text's last token. Attention is causal, so the padding after it changes nothing."""
    decoder = runner.decoder.weights
    assert runner.encoder and isinstance(decoder, Weights)
    tower, table = runner.encoder.tower, decoder.embedding
    assert tower.spec.text and tower.weights.text
    spec, weights = tower.spec.text.blocks, tower.weights.text

    def product(x: Tensor, layer: Linear) -> Tensor:
        runner.ops.linear(x, layer, out := x.new_empty(len(x), layer.weight.shape[0]))
        return out

    count, longest = len(texts), max(map(len, texts))
    padded = [token for text in texts for token in text + [0] * (longest - len(text))]
    ids = torch.tensor(padded, device=weights.positions.device)
    hidden = table.lookup(ids) if isinstance(table, Packed) else table[ids]
    hidden.view(count, longest, -1).add_(weights.positions[:longest])
    for block in weights.blocks:
        qkv = product(normalise(runner.ops, hidden, block.attention_norm), block.qkv).view(
            count, longest, 3, spec.heads, -1
        )
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(hidden.shape)
        runner.ops.linear(attended.contiguous(), block.output, hidden, add=True)
        inner = product(normalise(runner.ops, hidden, block.mlp_norm), block.up)
        activate(inner, spec.activation)
        runner.ops.linear(inner, block.down, hidden, add=True)
    ends = hidden[[index * longest + len(text) - 1 for index, text in enumerate(texts)]]
    norm = LayerNorm(decoder.norm.weight, weights.last_bias, spec.norm_eps)
    return _unit(product(normalise(runner.ops, ends, norm), weights.projection))


def _unit(rows: Tensor) -> list[list[float]]:
    rows = F.normalize(rows.float()).cpu()
    if not rows.isfinite().all():
        raise RequestError("A vector was not a number. If the model runs in float16, try --dtype bfloat16.", status=500)
    return rows.tolist()
