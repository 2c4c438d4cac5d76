"""The `attention` op on FlashInfer. Our Triton kernel norms, rotates and caches; FlashInfer then attends.

Its prefill wrapper serves decodes too, as it takes any number of query heads for each KV head. It plans every step on
the host, which a graph cannot hold, so `plan` is called before each replay.
"""

import torch
from flashinfer import BatchPrefillWithPagedKVCacheWrapper as Wrapper
from torch import Tensor

from engine.config import PAGE_SIZE, EngineConfig
from engine.errors import OutpostError
from engine.memory.backends import FLASHINFER_GROUP, flashinfer_workspace
from engine.memory.steps import staging_words
from engine.ops.flashinfer.table import fullest, page_table
from engine.ops.interface import Attention, Batch, Shape
from engine.ops.triton.attention import rotate_and_cache
from engine.ops.triton.backend import require_working
from engine.specs.model import ModelSpec

HEAD_DIMS = (64, 128, 256)


class Planner:
    """Plans for the layers that have one window and one scale."""

    def __init__(self, workspace: Tensor, config: EngineConfig, heads: int, layer: Attention) -> None:
        self._workspace, self._heads, self._window = workspace, heads, layer.window
        self._scale, self._dtype, (self._kv_heads, self._head_dim) = layer.scale, layer.keys.dtype, layer.keys.shape[2:]
        # One plan is in use at a time, so the wrappers share these.
        self._pages = workspace.new_empty(staging_words(config), dtype=torch.int32)
        self._schedule = workspace.new_empty((1 << 16) + 64 * config.chunked_prefill_size)
        self._sent = torch.cuda.Event()
        self._graphs: dict[Shape, Wrapper] = {}
        self._eager = self.wrapper = self._new_wrapper()
        self.batch: Batch | None = None

    def plan(self, batch: Batch, captured: bool) -> None:
        shape = batch.shape
        sequences, pages = batch.host[1:] if batch.host else (batch.sequences.cpu().numpy(), batch.pages.cpu().numpy())
        table = page_table(sequences, pages, self._window)
        if captured and shape not in self._graphs:
            self._graphs[shape] = self._new_wrapper(shape.sequences)
            table = fullest(shape.tokens, shape.sequences)
        self.batch, self.tokens = batch, int(table.query_starts[-1])
        self.wrapper = self._graphs[shape] if captured else self._eager
        query_starts, page_starts, indices, last_page_lengths = map(torch.from_numpy, table)
        self._sent.synchronize()  # The last plan waits in a pinned buffer until the device has taken it.
        self.wrapper.plan(
            query_starts,
            page_starts,
            indices.pin_memory().to(self._pages.device, non_blocking=True),  # From the host, its own copy would wait.
            last_page_lengths,
            self._heads,
            self._kv_heads,
            self._head_dim,
            PAGE_SIZE,
            causal=True,
            sm_scale=self._scale,
            window_left=(self._window or 0) - 1,
            q_data_type=self._dtype,
            max_token_per_sequence=batch.longest_query,
        )
        self._sent.record()

    def _new_wrapper(self, graph_sequences: int = 0) -> Wrapper:
        new = self._pages.new_empty
        buffers = {
            "qo_indptr_buf": new(graph_sequences + 1),
            "paged_kv_indptr_buf": new(graph_sequences + 1),
            "paged_kv_indices_buf": self._pages,
            "paged_kv_last_page_len_buf": new(graph_sequences),
        }
        wrapper = Wrapper(self._workspace, "NHD", graph_sequences > 0, backend="fa2", **buffers)
        wrapper.reset_workspace_buffer(self._workspace, self._schedule)  # in place of 16 MiB for each wrapper
        return wrapper


class FlashInferAttention:
    def __init__(self, config: EngineConfig, workspace_bytes: int) -> None:
        self._config = config
        self._workspace = torch.zeros(workspace_bytes, dtype=torch.uint8, device="cuda")
        self._planners: dict[tuple[object, ...], Planner] = {}

    def planner(self, heads: int, layer: Attention) -> Planner:
        kind = layer.window, layer.scale, heads, layer.keys.shape[2:]
        if kind not in self._planners:
            self._planners[kind] = Planner(self._workspace, self._config, heads, layer)
        return self._planners[kind]

    def plan(self, batch: Batch) -> None:
        for (window, *_), planner in self._planners.items():
            planner.plan(batch.windowed if window and batch.windowed else batch, captured=True)

    def __call__(self, qkv: Tensor, rotation: Tensor, layer: Attention, batch: Batch, out: Tensor) -> None:
        head_dim, width = layer.keys.shape[3], out.shape[1]
        planner = self.planner(width // head_dim, layer)
        if planner.batch is not batch:
            planner.plan(batch, captured=False)
        rotate_and_cache(qkv, rotation, layer, batch)
        q, out = (each[: planner.tokens, :width].unflatten(1, (-1, head_dim)) for each in (qkv, out))
        planner.wrapper.run(q, (layer.keys, layer.values), out=out, enable_pdl=False)


class FlashInferOps:
    def __init__(self, attention: FlashInferAttention) -> None:
        self.attention = attention


def load(config: EngineConfig, spec: ModelSpec | None) -> FlashInferOps:
    require_working(config)
    if config.kv_cache_dtype == "int8":
        raise OutpostError("FlashInfer cannot read the int8 cache.", "Leave --kv-cache-dtype out.")
    if spec is None:
        return FlashInferOps(FlashInferAttention(config, 128 << 20))
    for each in spec.attentions:
        if each.head_dim not in HEAD_DIMS or each.group > FLASHINFER_GROUP:
            raise OutpostError(
                f"FlashInfer is used for heads of {' or '.join(map(str, HEAD_DIMS))} channels, up to "
                f"{FLASHINFER_GROUP} for each KV head; this model has {each.head_dim} and {each.group}.",
                "Pass --attention-backend triton.",
            )
    if spec.borrowing:
        raise OutpostError("Some of this model's layers borrow a cache.", "Pass --attention-backend cuda.")
    if spec.vision and spec.vision.cutting.two_way:
        raise OutpostError("This model's picture tokens attend both ways.", "Pass --attention-backend cuda or triton.")
    attention = FlashInferAttention(config, flashinfer_workspace(spec, config))
    # The first plan compiles FlashInfer's kernels. If that fails, it does so before any weights are read.
    words = torch.tensor([[0, 1, 1, 0, 0, 0]], dtype=torch.int32)
    for each in set(spec.attentions):
        page = torch.empty(
            1, PAGE_SIZE, each.kv_heads, each.head_dim, dtype=getattr(torch, config.dtype), device="cuda"
        )
        planner = attention.planner(each.heads, Attention(page, page, each.scale, each.window))
        planner.plan(Batch(words, words[:, :4], words[0], 1, 1), captured=False)
    return FlashInferOps(attention)
