"""A runner for one rank. The decoder is the usual one: it is given a smaller model, and ops that sum over the ranks."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor

from engine.config import EngineConfig
from engine.errors import OutpostError
from engine.ops.interface import Experts, Linear, Norm, Ops, Shape
from engine.ops.select import Selection
from engine.parallel.loader import ShareLoader, Summed
from engine.parallel.team import Team
from engine.runtime.native import load_model
from engine.runtime.runner import Flight, Runner
from engine.scheduling.request import TokenLogprob
from engine.scheduling.scheduler import Work
from engine.specs.model import ModelSpec
from engine.specs.shares import share_spec


class RankRunner(Runner):
    """Every rank builds one, so they warm up and capture graphs in step. `selection` is for the share."""

    def __init__(self, spec: ModelSpec, config: EngineConfig, selection: Selection, team: Team) -> None:
        self._team, share = team, share_spec(spec, config.tp_size)
        ops = summing(selection.ops, team)
        model = load_model(share, config, ops, partial(ShareLoader, spec, team.rank))
        config = config if team.nccl else replace(config, disable_cuda_graph=True)  # a graph cannot hold gloo's work
        super().__init__(share, config, replace(selection, ops=ops), model)

    def follow(self) -> NoReturn:
        """Runs the layers whenever rank 0 does."""
        self._staging.uploaded = None
        while True:
            self._team.share(header := torch.zeros(6, dtype=torch.int64))
            *sizes, words, depth = header.tolist()
            hidden = self.decoder.hidden[: sizes[0]]
            self._run_together(Shape(*sizes), words, hidden.new_empty(depth, *hidden.shape))

    def read(self, flight: Flight) -> Iterator[tuple[Work, list[int], list[TokenLogprob] | None]]:
        results = list(super().read(flight))
        if self._team.lost:  # A sum that NCCL gave up on leaves tokens that mean nothing.
            raise self._team.lost
        return iter(results)

    def close(self) -> None:
        del self._graphs  # NCCL cannot end while a graph holds its work

    def _run_layers(self, shape: Shape, early: Tensor | None) -> None:
        added = self.decoder.hidden[:0] if early is None else early[:, : shape.tokens].contiguous()
        assert self._staging.uploaded is not None
        words = len(self._staging.uploaded)
        try:
            self._team.share(torch.tensor([*shape, words, len(added)]))
            self._run_together(shape, words, added)
        except Exception as error:  # Even a shortage of memory is the end: the ranks are no longer in step.
            raise self._team.lost or OutpostError("A rank failed during a step.", "The log has the cause.") from error

    def _run_together(self, shape: Shape, words: int, added: Tensor) -> None:
        hidden = self.decoder.hidden[: shape.tokens]
        for values in (self._staging.words(words), hidden, added):
            if len(values):
                self._team.share(values)
        super()._run_layers(shape, added if len(added) else None)


def summing(ops: Ops, team: Team) -> Ops:
    """Only rank 0 keeps the residual in what is summed, so the sum is the new residual."""

    def linear(x: Tensor, layer: Linear, out: Tensor, norm: Norm | None = None, add: bool = False) -> None:
        summed = isinstance(layer, Summed)
        ops.linear(x, layer, out, norm, add and not (summed and team.rank))
        if summed:
            team.add_up(out)

    def experts(x: Tensor, norm: Norm, logits: Tensor, layer: Experts, shared: Tensor | None) -> None:
        residual = x.clone() if team.rank else None
        ops.experts(x, norm, logits, layer, shared)
        team.add_up(x if residual is None else x.sub_(residual))

    wrapped = copy(ops)
    vars(wrapped).update(linear=linear, experts=experts)
    return wrapped
