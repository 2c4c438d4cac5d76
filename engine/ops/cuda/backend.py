"""The ops on our own kernels. Every buffer is allocated here, once: no launcher allocates or waits."""

from ctypes import Structure

from engine.config import EngineConfig
from engine.device.context import current_device
from engine.device.interface import Buffer, Device
from engine.errors import OutpostError
from engine.integers import ceil_div
from engine.memory.backends import SAMPLE_PARTS, Scratch, scratch
from engine.ops.cuda.attention import HEAD_DIMS, LARGEST_GROUP, AttentionLauncher
from engine.ops.cuda.cached_attention import CACHED_HEAD_DIMS
from engine.ops.cuda.delta import DELTA_HEAD, DELTA_TAPS, DeltaLauncher
from engine.ops.cuda.experts import LARGEST_FAN, MOST_EXPERTS, ExpertsLauncher
from engine.ops.cuda.kernels import Kernels, LoadedPack
from engine.ops.cuda.linear import LinearLauncher
from engine.ops.cuda.loading import LoadingLauncher
from engine.ops.cuda.logits import LARGEST_SAMPLE_PART, LogitsLauncher
from engine.ops.cuda.low_rank import LowRankLauncher
from engine.ops.cuda.planes import RefineLauncher
from engine.ops.cuda.rows import RowsLauncher
from engine.ops.cuda.structs import MatrixView, describe, fields
from engine.ops.cuda.tower import TowerKernels, declined_for_towers
from engine.ops.interface import Batch, Matrix, Rotary
from engine.ops.packed import Packed
from engine.specs.model import ModelSpec


class EmbedArgs(Structure):
    _fields_ = (("matrix", MatrixView), ("low", MatrixView), *fields("tokens sampled history out", "", "gain"))


class RotaryArgs(Structure):
    _fields_ = fields("tokens frequencies axes out", "", "gain")


class CudaOps(TowerKernels):
    def __init__(self, kernels: Kernels, sizes: Scratch, dtype: str, device: Device) -> None:
        self.declined: dict[str, str] = {}
        self._kernels, self._dtype = kernels, dtype
        buffers = device.allocate(sizes.buffers(dtype))
        self.linear = LinearLauncher(kernels, buffers, dtype)
        self.adapted_linear = LowRankLauncher(kernels, self.linear, dtype)
        self.refine = RefineLauncher(kernels, self.linear, dtype)
        self.add_norm = self.linear.add_norm
        self.experts = ExpertsLauncher(kernels, self.linear, buffers, dtype)
        attention = AttentionLauncher(kernels, buffers, dtype)
        self.attention, self.varlen_attention = attention.paged, attention.varlen
        logits, loading = LogitsLauncher(kernels, buffers), LoadingLauncher(kernels, dtype)
        self.sample, self.bias, self.mask, self.score = logits.sample, logits.bias, logits.mask, logits.score
        rows = RowsLauncher(kernels, dtype)
        self.add, self.gather, self.pick, self.multiply = rows.add, rows.gather, rows.pick, rows.multiply
        self.scale, self.clamp, self.cap = rows.scale, rows.clamp, logits.cap
        self.delta = DeltaLauncher(kernels, dtype)
        self.store, self.store_codes = loading.store, loading.store_codes

    def embed(
        self, table: Matrix, batch: Batch, sampled: Buffer, history: Buffer, out: Buffer, gain: float = 1
    ) -> None:
        matrix, bits = describe(table)
        args = EmbedArgs(
            matrix=matrix,
            tokens=batch.tokens.data_ptr(),
            sampled=sampled.data_ptr(),
            history=history.data_ptr(),
            out=out.data_ptr(),
            gain=gain,
        )
        kernel = f"embed_{bits}_{self._dtype}"
        if isinstance(table, Packed) and table.low:
            kernel, args.low = f"embed_planes_{self._dtype}", describe(table.low)[0]
        warps = min(ceil_div(matrix.columns, 256 if bits == 16 else 64), 32)
        self._kernels.launch("embed", kernel, (out.shape[0], 1, 1), 32 * warps, args, early=False)

    def rotary(self, rotary: Rotary, batch: Batch, out: Buffer) -> None:
        args = RotaryArgs(
            tokens=batch.tokens.data_ptr(),
            frequencies=rotary.frequencies.data_ptr(),
            axes=rotary.axes.data_ptr(),
            out=out.data_ptr(),
            gain=rotary.gain,
        )
        self._kernels.launch("embed", "rotary", (out.shape[0], 1, 1), out.shape[1] // 2, args)


def load(config: EngineConfig, spec: ModelSpec | None) -> CudaOps:
    if config.device != "cuda":
        raise OutpostError("No GPU is in use.", "Run `toolkit env` to see why, or choose a GPU recipe.")
    if config.dtype == "float32":
        raise OutpostError("The kernels work in 16 bits.", "Pass --dtype bfloat16 or float16.")
    if config.kernel_pack is None:
        raise OutpostError("There is no kernel pack.", "Run `toolkit build`.")
    sizes = scratch(spec, config) if spec else Scratch()
    device = current_device(config)
    ops = CudaOps(LoadedPack(config.kernel_pack, device, config.sm_count), sizes, config.dtype, device)
    ops.declined = declined(spec) if spec else {}
    return ops


def declined(spec: ModelSpec) -> dict[str, str]:
    """The ops that the kernels cannot run for this model, and why."""
    reasons = declined_for_towers(spec)
    for attention in spec.attentions:
        sizes = HEAD_DIMS if attention.borrows is None else CACHED_HEAD_DIMS
        if attention.head_dim not in sizes or attention.group > LARGEST_GROUP:
            reasons["attention"] = (
                f"the kernels take heads of {' or '.join(map(str, sizes))} channels, up to {LARGEST_GROUP} for "
                f"each KV head; this model has {attention.head_dim} and {attention.group}."
            )
    if spec.hidden_size % 8 or any(mlp.inner % 8 for mlp in spec.mlps):
        for op in ("embed", "linear", "adapted_linear", "add_norm", "add", "gather"):
            reasons[op] = "the kernels take widths that are multiples of 8."
    if any(
        each.count > MOST_EXPERTS or each.fan > LARGEST_FAN or each.inner % 64 or spec.hidden_size % 64
        for each in spec.mixtures
    ):
        reasons["experts"] = (
            f"the kernels pick up to {LARGEST_FAN} of {MOST_EXPERTS} experts, whose widths are multiples of 64."
        )
    if any(
        (each.key_size, each.value_size, each.taps) != (DELTA_HEAD, DELTA_HEAD, DELTA_TAPS) for each in spec.recurrent
    ):
        reasons["delta"] = f"the kernel takes heads of {DELTA_HEAD} channels, after a convolution of {DELTA_TAPS} taps."
    if any(each.gated and each.head_dim % 8 for each in spec.attentions):
        reasons["multiply"] = "the kernel takes widths that are multiples of 8."
    if spec.vocab_size > SAMPLE_PARTS * LARGEST_SAMPLE_PART:
        reasons["sample"] = f"the kernel takes vocabularies of up to {SAMPLE_PARTS * LARGEST_SAMPLE_PART} tokens."
    return reasons
