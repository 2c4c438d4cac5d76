"""What pictures need beside the tower's weights: its buffers, and the caches."""

import math
from typing import NamedTuple

from engine.config import EngineConfig
from engine.memory.buffers import ALIGNMENT, ITEM_BYTES, Buffers, BufferSpec, aligned
from engine.specs.model import ModelSpec
from engine.specs.tower_tensors import patch_columns
from engine.specs.vision import VisionSpec

CACHED_FEATURE_BYTES = 16 << 20
"""The tower's outputs are kept in this much, or in the room for two of the largest pieces if that is more."""
CACHED_FEATURE_TOKENS = 4096
"""But for no more tokens than this, or than a request can have."""
TABLE_BYTES_PER_ROW = 80
"""A bound on the indices and weights that go with a patch, or with a token of a mosaic or a text."""
ALIGNING = 16 * ALIGNMENT
"""For the gaps between the parts of a buffer that is cut up."""
PIXEL_CACHE_BYTES = 32 << 20
EMBEDDED_TEXTS = 16
"""So many are embedded in one turn."""
SLAB_ROWS = 1024
"""cuBLAS reaches its full speed on as many rows of a matrix."""

FLOAT = ITEM_BYTES["float32"]


class TowerScratch(NamedTuple):
    """In elements. With as many, a picture's products are cut into neither runs of patches nor narrow slabs."""

    normed: int = 0
    wide: int = 0
    largest_matrix: int = 0


def tower_tokens(vision: VisionSpec, config: EngineConfig) -> int:
    """The most that go through the tower at once: one picture of `max_pixels`, or several smaller ones."""
    smallest = max(vision.tile_tokens, 1)
    return max(min(config.max_pixels // vision.cell**2, config.max_request_tokens), smallest)


def tower_patches(vision: VisionSpec, config: EngineConfig) -> int:
    """Of those tokens, with each tile's class token."""
    tokens = tower_tokens(vision, config)
    class_tokens = tokens // vision.tile_tokens if vision.class_tokens else 0
    return tokens * vision.merge**2 + class_tokens


def feature_width(spec: ModelSpec) -> int:
    return spec.vector_size or spec.hidden_size


def tower_buffers(spec: ModelSpec, config: EngineConfig) -> Buffers:
    """A native tower's. Those in bytes are cut up anew for each call."""
    assert spec.vision
    vision, patches = spec.vision, tower_patches(spec.vision, config)
    hidden = max(rows * tower.width for tower, rows in _streams(vision, config)) * ITEM_BYTES[config.dtype]
    features = _held_tokens(vision, config) * _token_bytes(spec, config)
    buffers = {
        "hidden": BufferSpec((hidden,), "uint8"),
        "work": BufferSpec((2 * aligned(math.ceil(_work_bytes(spec, config) / 2)),), "uint8"),
        "features": BufferSpec((features,), "uint8"),
        "tables": BufferSpec((patches * TABLE_BYTES_PER_ROW + ALIGNING,), "uint8"),
        "faults": BufferSpec((tower_tokens(vision, config),), "int32"),
        "levels": BufferSpec((2, 3), "float32"),
        "frequencies": BufferSpec((2, vision.width // vision.heads // 4), "float32"),
    }
    if vision.clamping:
        buffers["turning_order"] = BufferSpec((vision.width // vision.heads,), "int32")
    if vision.text:
        tokens = EMBEDDED_TEXTS * vision.text.positions
        buffers["text_tables"] = BufferSpec((tokens * TABLE_BYTES_PER_ROW + ALIGNING,), "uint8")
    return buffers


def encoder_buffers(spec: ModelSpec, config: EngineConfig) -> Buffers:
    """The cache of features, and a step's additions to the early layers, which must outlast their place in it."""
    assert spec.vision
    additions = len(spec.vision.early_layers), config.chunked_prefill_size, spec.hidden_size
    return {
        "cache": BufferSpec((feature_cache_bytes(spec, config),), "uint8"),
        "additions": BufferSpec(additions, config.dtype, zeroed=True),
    }


def feature_cache_bytes(spec: ModelSpec, config: EngineConfig) -> int:
    """No less than the largest piece takes, so that it lasts through every chunk of its prefill."""
    assert spec.vision
    token = _token_bytes(spec, config)
    if spec.hosted and spec.hosted.tower:
        largest = spec.hosted.tower.tokens
    else:
        mosaic = min(_mosaic_tokens(spec.vision, config), config.max_request_tokens)
        largest = max(tower_tokens(spec.vision, config), mosaic)
    wanted = min(max(CACHED_FEATURE_BYTES // token, 2 * largest), CACHED_FEATURE_TOKENS, config.max_request_tokens)
    return aligned(max(largest, wanted) * token)


def tower_passing(spec: ModelSpec, config: EngineConfig) -> int:
    """On the host, the cache of pixels and a call's copies of them; and what the reference ops allocate as they go."""
    assert spec.vision
    vision = spec.vision
    pixels = _held_tokens(vision, config) * vision.merge**2 * vision.patch_levels
    on_host = PIXEL_CACHE_BYTES + (2 if _mosaic_tokens(vision, config) else 1) * pixels
    return on_host + (0 if "cuda" in config.backends else _reference_bytes(spec, config))


def tower_scratch(spec: ModelSpec, config: EngineConfig) -> TowerScratch:
    if (vision := spec.vision) is None:
        return TowerScratch()
    patches = tower_patches(vision, config)
    return TowerScratch(
        normed=patches * vision.width if vision.rms_norm and not vision.clamping else 0,
        wide=patches * min(2 * vision.padded_inner, SLAB_ROWS) if vision.gated else 0,
        largest_matrix=vision.width * max(2 * vision.padded_inner, 3 * vision.width, SLAB_ROWS // 4 * vision.merge**2),
    )


def _streams(vision: VisionSpec, config: EngineConfig) -> list[tuple[VisionSpec, int]]:
    """Each tower, with the most rows that go through its blocks at once."""
    streams = [(vision, tower_patches(vision, config))]
    if text := vision.text:
        streams.append((text.blocks, EMBEDDED_TEXTS * text.positions))
    return streams


def _work_bytes(spec: ModelSpec, config: EngineConfig) -> int:
    """The most that one stage needs."""
    assert spec.vision
    vision, item = spec.vision, ITEM_BYTES[config.dtype]
    tokens, patches = tower_tokens(vision, config), tower_patches(vision, config)
    pixels = tokens // vision.tile_tokens * 3 * vision.tile**2 if vision.tile else patches * vision.patch_levels
    embedding = patches * patch_columns(vision) * item + pixels
    # A norm or the attention's result, beside the queries, keys and values or the MLP's middle.
    blocks = max(
        rows * (each.width + max(3 * each.width, each.padded_inner)) for each, rows in _streams(vision, config)
    )
    if (
        vision.clamping
    ):  # A norm and its clamped copy, beside four more of their size or both halves of the MLP's middle.
        blocks = patches * (2 * vision.width + max(4 * vision.width, 2 * vision.inner))
    merging = 2 * max(patches * vision.width, tokens * feature_width(spec))
    arranging = 0
    if _mosaic_tokens(vision, config):
        held = _held_tokens(vision, config)
        newlines = held // (vision.tile // vision.cell)
        arranging = (held + newlines) * (_token_bytes(spec, config) + TABLE_BYTES_PER_ROW)
    return max(embedding, blocks * item, merging * item, arranging) + ALIGNING


def _reference_bytes(spec: ModelSpec, config: EngineConfig) -> int:
    """The largest of the levels, RoPE or a norm, the MLP's middle, and a merger's product or a mosaic's blend."""
    assert spec.vision
    vision, item = spec.vision, ITEM_BYTES[config.dtype]
    sizes = [3 * FLOAT * _held_tokens(vision, config) * feature_width(spec)]
    for tower, rows in _streams(vision, config):
        middle = ((3 if tower.gated else 1) * tower.padded_inner + tower.width) * item
        norm_or_rope = (3 if tower.tile else 6) * FLOAT * tower.width
        sizes.append(rows * max((2 * FLOAT + 1) * tower.patch_levels, norm_or_rope, middle))
    return max(sizes)


def _token_bytes(spec: ModelSpec, config: EngineConfig) -> int:
    assert spec.vision
    return (1 + len(spec.vision.early_layers)) * feature_width(spec) * ITEM_BYTES[config.dtype]


def _held_tokens(vision: VisionSpec, config: EngineConfig) -> int:
    """The most features of one call. A mosaic's tiles go through in turns, and a newline's embedding follows them."""
    tokens, mosaic = tower_tokens(vision, config), _mosaic_tokens(vision, config)
    return max(tokens, mosaic) + 1 if mosaic else tokens


def _mosaic_tokens(vision: VisionSpec, config: EngineConfig) -> int:
    """The most features that are laid out side by side, with the newlines after their rows."""
    if vision.cutting.layout != "mosaic":
        return 0
    side, most = vision.tile // vision.cell, config.max_pixels // vision.tile**2
    sizes = [(columns * side + 1) * rows * side for columns, rows in vision.cutting.grids if columns * rows <= most]
    return max([side**2 + 1, *sizes])
