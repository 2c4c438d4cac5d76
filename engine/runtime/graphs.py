"""CUDA graphs of the decoder's layers, for the steps whose launches could take the host longer than the device."""

from functools import partial

from engine.config import EngineConfig
from engine.device.interface import Buffer, Device, Graph
from engine.memory.steps import GRAPH_SEQUENCES, GraphSizes, graph_sizes
from engine.ops.interface import Batch, Planned, Shape
from engine.ops.select import Selection
from engine.runtime.protocols import Decoder
from engine.runtime.staging import Staging
from engine.specs.model import ModelSpec

READS_ON_THE_HOST = ("reference", "torch")
"""These back ends' ops read the batch or the routing on the host, which a graph cannot replay."""


class Graphs:
    def __init__(
        self,
        device: Device,
        decoder: Decoder,
        selection: Selection,
        staging: Staging,
        spec: ModelSpec,
        config: EngineConfig,
        early: Buffer | None = None,
    ) -> None:
        """The graphs of prefills always add `early`, so it must be zero for a step that has none."""
        waiting = ["attention", *(["experts"] if spec.mixtures else []), *(["delta"] if spec.recurrent else [])]
        replayable = not any(selection.backends[op] in READS_ON_THE_HOST for op in waiting)
        sizes = graph_sizes(config) if replayable else GraphSizes()
        attention = selection.ops.attention if replayable else None
        self._device, self._planned = device, attention if isinstance(attention, Planned) else None
        self._telling_depth = spec.telling_depth
        """So many layers are run before each capture, to load their kernels."""
        self._decoder, self._staging = decoder, staging
        self._decode = [Shape(size, size, size, 1) for size in sizes.decode]
        self._prefill = [Shape(size, 1, 0, size) for size in sizes.checking]
        self._prefill += [Shape(size, GRAPH_SEQUENCES, 0, size) for size in (*sizes.prefill, *sizes.long_prefill)]
        self._graphs = {shape: self._capture(shape, None) for shape in self._decode}
        self._waiting = {shape for shape in self._prefill if shape.tokens in sizes.long_prefill}
        """Long prefills are captured when they first come, which spares the start their time."""
        self._graphs |= {shape: self._capture(shape, early) for shape in self._prefill if shape not in self._waiting}
        self._early = early

    def pad(self, shape: Shape) -> Shape:
        """The smallest captured shape with room for this one, or else this one."""
        candidates = self._decode if shape.decodes == shape.tokens else self._prefill
        for captured in candidates:
            if captured.tokens >= shape.tokens and captured.sequences >= shape.sequences:
                return captured
        return shape

    def run(self, shape: Shape, early: Buffer | None = None) -> None:
        graph = self._graphs.get(shape)
        if graph and (early is None or (early is self._early and shape in self._prefill)):
            if self._planned:
                self._planned.plan(self._staging.batch(shape))
            graph.replay()
            return
        batch = self._staging.batch(shape)
        self._decoder.forward(batch, early=early)
        if shape in self._waiting:
            self._waiting.remove(shape)
            self._plan(batch)
            self._graphs[shape] = self._device.capture(partial(self._decoder.forward, batch, early=self._early))

    def _capture(self, shape: Shape, early: Buffer | None) -> Graph:
        batch = self._staging.upload([], shape, {}).batch
        self._plan(batch)
        self._decoder.forward(batch, self._telling_depth, early)
        self._device.synchronize()
        return self._device.capture(partial(self._decoder.forward, batch, early=early))

    def _plan(self, batch: Batch) -> None:
        if self._planned:
            self._planned.plan(batch)
