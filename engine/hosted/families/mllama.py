"""Llama 3.2 Vision. `hosted/crossing.py` says how its pictures come to be in the paged cache."""

import torch
from torch import Tensor, nn

from engine.hosted.attention import slots_of_rows
from engine.hosted.crossing import CrossingStep, find_text
from engine.hosted.decoder import HostedDecoder
from engine.hosted.tower import TiledTower
from engine.hosted.weights import build
from engine.ops.interface import Batch
from engine.specs.model import ModelSpec


class MllamaDecoder(HostedDecoder):
    def forward(self, batch: Batch, depth: int | None = None, early: Tensor | None = None) -> None:
        tower = self._hosted.tower
        if tower is None:
            super().forward(batch, depth, early)
            return
        hidden, slots = self.hidden[: len(batch.tokens)], slots_of_rows(batch.layout)
        is_text = self.history[slots] <= tower.vision.image_token
        self._cache_features(hidden[~is_text], slots[~is_text])

        text, sights = find_text(batch.layout, self.history, tower)
        if not text:
            return
        step = CrossingStep(self._hosted.layers, self._cache, text, sights)
        inputs = {}
        if sights:  # transformers runs its crossing layers only if it is given some states, which `step` then ignores
            inputs["cross_attention_states"] = hidden[None, :1]
            inputs["full_text_row_masked_out_mask"] = step.follows_a_picture().view(1, 1, -1, 1)
        hidden[is_text] = self._run_layers(hidden[is_text], step, depth, **inputs)

    def _cache_features(self, features: Tensor, slots: Tensor) -> None:
        """Stores their keys and values for every crossing layer."""
        if len(slots) == 0:
            return
        by_head = (len(slots), self._hosted.cached.heads, -1)
        for index in self._model.cross_attention_layers:
            module = self._model.layers[index].cross_attn
            keys = module.k_norm(module.k_proj(features).view(by_head))
            values = module.v_proj(features).view(by_head)
            self._cache[self._hosted.layers[index].store].index_copy_(0, slots, torch.cat((keys, values), -1))


class MllamaTower(TiledTower):
    @classmethod
    def build_parts(cls, spec: ModelSpec) -> dict[str, nn.Module]:
        assert spec.hosted and spec.hosted.tower
        settings = spec.hosted.tower.config
        return {
            "vision_model": build("MllamaVision", settings, attn_implementation="sdpa"),
            "multi_modal_projector": nn.Linear(settings["vision_output_dim"], spec.hidden_size, device="meta"),
        }

    def _see(self, tiles: Tensor) -> Tensor:
        """The model always takes its greatest number of tiles, and is told which of them are real."""
        rows, columns, *tile_shape = tiles.shape
        real, most = rows * columns, self._parts.vision_model.max_num_tiles
        padded = torch.cat((tiles.flatten(0, 1), tiles.new_zeros(most - real, *tile_shape)))
        is_real = torch.arange(most, device=tiles.device) < real
        arrangement = 1 + self._vision.cutting.grids.index((columns, rows))  # 0 stands for no picture
        seen = self._parts.vision_model(  # each has a batch of one prompt with one picture in front
            pixel_values=padded[None, None],
            aspect_ratio_ids=torch.full((1, 1), arrangement, device=tiles.device),
            aspect_ratio_mask=is_real.long()[None, None],
        )
        features: Tensor = self._parts.multi_modal_projector(seen.last_hidden_state)
        return features
