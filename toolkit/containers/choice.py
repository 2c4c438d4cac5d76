"""Which of a recipe's images a deployment needs."""

from collections.abc import Iterator
from pathlib import Path

from engine.specs.files import CheckpointFiles
from engine.specs.model import read_spec
from toolkit.also import further_paths, own_target
from toolkit.containers.description import absolute, is_folder
from toolkit.containers.image import holds_torch, image_name
from toolkit.launch import model_source
from toolkit.runtime import choose_runtime
from toolkit.target import Target


def needs_torch(target: Target) -> bool:
    """Whether the target's image must have torch and transformers, judged by the models' files that are at hand."""
    if holds_torch(target.recipe, choose_runtime(target).name == "torch"):
        return True
    return any(_model_needs_torch(*each) for each in _models_at_hand(target))


def needs_pyav(target: Target) -> bool:
    """A model of speech can answer nothing without it."""
    return any(read_spec(folder).transcribes for _, folder in _models_at_hand(target))


def _models_at_hand(target: Target) -> Iterator[tuple[Target, Path]]:
    further = [own_target(target, name, path) for name, path in further_paths(target.settings).items()]
    for each in (target, *further):
        path = each.settings.model_path
        may_be_here = path is not None and (not is_folder(path) or absolute(path).is_dir())
        if may_be_here and (folder := model_source(each).cached()):
            yield each, folder


def _model_needs_torch(target: Target, folder: Path) -> bool:
    from engine.text.tokenizer import needs_transformers

    converts_tokenizer = not target.settings.skip_tokenizer_init and needs_transformers(CheckpointFiles(folder))
    return converts_tokenizer or choose_runtime(target, read_spec(folder)).name == "torch"


def image_for(target: Target, registry: str | None = None) -> str:
    return image_name(target.recipe, registry, needs_torch(target))
