"""What drafts for a model: a smaller model, or a head that also reads the model's residual stream."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from engine.config import EngineConfig
from engine.errors import OutpostError
from engine.specs.families import Config
from engine.specs.files import CheckpointFiles
from engine.specs.layers import AttentionSpec, LayerSpec
from engine.specs.model import ModelSpec, describe, read_spec

MTP = "mtp"
"""How the names of Qwen3.5's own head begin."""
SIZE_TOLERANCE = 0.02
"""Models with one tokenizer differ by less than this in their padding and added tokens."""
USE_NGRAM = "Use --speculative-algorithm NGRAM, which needs no drafter."
SAME_TOKENIZER = "Choose a smaller model of the same family, with the same tokenizer."
RIGHT_HEAD = "Choose the EAGLE-3 head that was trained for this model."


@dataclass(frozen=True)
class MtpSpec:
    """Reads the model's last residual stream, and shares its embedding and its output head."""


@dataclass(frozen=True)
class EagleSpec:
    taps: tuple[int, ...]
    """It reads the residual stream as it enters these layers of the model."""
    tapped_width: int
    own_embedding: bool
    feature_norm: Literal["none", "each", "together"]
    norm_before_residual: bool
    norm_output: bool
    """A draft's result is normed before the next draft takes it."""


@dataclass(frozen=True)
class DrafterSpec:
    folder: Path
    decoder: ModelSpec
    """Its own layers."""
    vocab_size: int
    """The model's."""
    drafted_tokens: int
    """How many of those it scores: the first, unless it has a map."""
    head: MtpSpec | EagleSpec | None = None

    @property
    def has_map(self) -> bool:
        return isinstance(self.head, EagleSpec) and self.decoder.vocab_size < self.vocab_size

    @property
    def lead(self) -> int:
        """A whole model caches each new token a step before its model does. A head puts it in the slot before."""
        return 0 if self.head else 1

    @property
    def module(self) -> str:
        """How the names of its layers begin."""
        return MTP if isinstance(self.head, MtpSpec) else "model"


def read_drafter(model: ModelSpec, config: EngineConfig) -> DrafterSpec | None:
    """Refuses a drafter that does not suit the model."""
    if not config.has_drafter:
        return None
    if not model.generates:
        raise OutpostError(f"A {model.model_type} model has no use for drafts.", "Leave out --speculative-algorithm.")
    if model.hosted:
        raise OutpostError(f"Models of type {model.model_type} run on transformers, and take no drafter.", USE_NGRAM)
    if config.tp_size > 1:
        raise OutpostError("A drafter cannot be used with --tp-size.", USE_NGRAM)
    algorithm, path = config.speculative_algorithm, config.speculative_draft_model_path
    if path and algorithm != "EAGLE3" and _is_eagle(CheckpointFiles(path).config()):
        raise OutpostError(f"{path} holds an EAGLE-3 head.", "Pass --speculative-algorithm EAGLE3.")
    if algorithm == "NEXTN":
        drafter = _mtp(model, CheckpointFiles(path or config.model_path), random=config.load_format == "dummy")
    elif path is None:
        raise OutpostError(f"{algorithm} needs a drafter.", "Name it with --speculative-draft-model-path.")
    else:
        drafter = (_eagle if algorithm == "EAGLE3" else _standalone)(model, CheckpointFiles(path))
    limit = config.speculative_draft_vocab_size or drafter.drafted_tokens
    return replace(drafter, drafted_tokens=min(drafter.drafted_tokens, limit))


def _standalone(model: ModelSpec, files: CheckpointFiles) -> DrafterSpec:
    own = read_spec(files.folder)
    if not (own.layers and own.generates):
        raise OutpostError(f"The drafter, of type {own.model_type}, is not a native decoder.", SAME_TOKENIZER)
    if own.recurrent:
        raise OutpostError(
            "The drafter has recurrent layers, whose state cannot take a wrong draft back.",
            "Pass --speculative-algorithm NEXTN and no drafter, to use a Qwen3.5 model's own MTP layer.",
        )
    if own.layer_inputs_size:
        raise OutpostError("The drafter looks each token up on the host, which never sees its drafts.", USE_NGRAM)
    if abs(own.vocab_size - model.vocab_size) > SIZE_TOLERANCE * model.vocab_size:
        cause = f"The drafter's vocabulary has {own.vocab_size} tokens, and the model's {model.vocab_size}."
        raise OutpostError(cause, SAME_TOKENIZER)
    decoder = _as_drafter(own, own.layers)
    return DrafterSpec(files.folder, decoder, model.vocab_size, min(own.vocab_size, model.vocab_size))


def _mtp(model: ModelSpec, files: CheckpointFiles, random: bool) -> DrafterSpec:
    own = describe(files.config(), files)
    if f"{MTP}." not in own.skipped:
        raise OutpostError(
            f"Models of type {own.model_type} have no MTP layer.",
            "NEXTN is for Qwen3.5. Choose STANDALONE, EAGLE3 or NGRAM as the --speculative-algorithm.",
        )
    if own.hidden_size != model.hidden_size:
        cause = f"The MTP layer is for a model of width {own.hidden_size}, and this one has {model.hidden_size}."
        raise OutpostError(cause, "Name the model that this one was made from.")
    if not random and (names := files.tensor_names()) is not None:
        stored = [name for name in names if name.startswith(f"{MTP}.")]
        if not stored:
            raise OutpostError(
                f"{files.folder} has no {MTP}.* tensors. transformers and most converters drop them.",
                "Give the model that it was made from as --speculative-draft-model-path.",
            )
        if all(name.endswith((".weight", "_proj")) for name in stored):  # A quantiser has passed it over.
            own = replace(own, scheme=None)
    layer = next(layer for layer in reversed(own.layers) if isinstance(layer.mixer, AttentionSpec))
    return DrafterSpec(files.folder, _as_drafter(own, (layer,)), model.vocab_size, model.vocab_size, MtpSpec())


def _eagle(model: ModelSpec, files: CheckpointFiles) -> DrafterSpec:
    config = files.config()
    if not _is_eagle(config):
        raise OutpostError(
            f"{files.config_path} does not describe an EAGLE-3 head.",
            "If it is a whole model, pass --speculative-algorithm STANDALONE.",
        )
    if isinstance(nested := config.get("transformer_layer_config"), dict):
        own = describe({"model_type": "qwen3", **nested}, files)
    else:  # The original's block is a Llama's, whatever model it was trained for.
        own = describe({**config, "model_type": "llama"}, files)
    if not own.layers or own.recurrent:
        raise OutpostError(f"The head's layers are of type {own.model_type}.", "Choose one with Llama's or Qwen3's.")
    try:
        head = _eagle_options(config, own, model.depth)
        drafted = int(config.get("draft_vocab_size") or own.vocab_size)
    except (TypeError, ValueError, AttributeError) as error:
        fix = "Restore the file that was published with the head."
        raise OutpostError(f"{files.config_path} holds an unusable value: {error}.", fix) from error
    if (head.tapped_width, max(own.vocab_size, drafted)) != (model.hidden_size, model.vocab_size):
        raise OutpostError(
            f"The head is for a model of width {head.tapped_width} with {own.vocab_size} tokens. "
            f"This one has {model.hidden_size} and {model.vocab_size}.",
            RIGHT_HEAD,
        )
    if not all(0 <= tap <= model.depth for tap in head.taps):
        raise OutpostError(f"The head reads layers {list(head.taps)} of a model that has {model.depth}.", RIGHT_HEAD)
    first, *rest = own.layers
    assert isinstance(first.mixer, AttentionSpec)
    layers = (replace(first, mixer=replace(first.mixer, joined=True)), *rest)
    decoder = replace(_as_drafter(own, layers), vocab_size=drafted, tied_head=False)
    return DrafterSpec(files.folder, decoder, model.vocab_size, drafted, head)


def _eagle_options(config: Config, own: ModelSpec, depth: int) -> EagleSpec:
    key = "eagle_aux_hidden_state_layer_ids"
    after = (config.get("eagle_config") or {}).get(key) or ()  # Here it names the layers whose results are read.
    taps = config.get(key) or [layer + 1 for layer in after] or (2, depth // 2, depth - 3)
    width = int(config.get("target_hidden_size") or own.hidden_size)
    return EagleSpec(
        taps=tuple(sorted(map(int, taps))),
        tapped_width=width,
        # Otherwise a stored embedding is a copy of the model's.
        own_embedding=bool(config.get("embed_requires_grad")) or width != own.hidden_size,
        feature_norm="each" if config.get("fc_norm") else "together" if config.get("norm_before_fc") else "none",
        norm_before_residual=bool(config.get("norm_before_residual")),
        norm_output=bool(config.get("norm_output")),
    )


def _is_eagle(config: Config) -> bool:
    if "speculators_model_type" in config:
        return bool(config["speculators_model_type"] == "eagle3")
    return "draft_vocab_size" in config or "eagle3" in str(config.get("architectures")).lower()


def _as_drafter(spec: ModelSpec, layers: tuple[LayerSpec, ...]) -> ModelSpec:
    """It has no tower, and all its caches lie in the model's ordinary pages."""

    def in_ordinary_pages(layer: LayerSpec) -> LayerSpec:
        assert isinstance(layer.mixer, AttentionSpec)
        return replace(layer, mixer=replace(layer.mixer, pool="full"))

    return replace(spec, layers=tuple(map(in_ordinary_pages, layers)), vision=None, logit_cap=None, skipped=())
