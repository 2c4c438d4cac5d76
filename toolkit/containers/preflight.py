"""Refuses, where a bundle is made, what `serve` would refuse on the board. It needs neither a GPU nor much memory."""

import logging
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from engine.config import EngineConfig
from engine.errors import OutpostError, RequestError
from engine.frontend.intake import Intake
from engine.media.plans import read_levels
from engine.models.drafter import inspect_drafter
from engine.models.inspection import inspect_weights
from engine.models.opening import read_matrix
from engine.specs.drafter import read_drafter
from engine.specs.files import CheckpointFiles
from engine.specs.model import ModelSpec, read_spec
from engine.specs.unmerged import original_norms, read_unmerged
from engine.text.dialect import Dialect
from engine.text.history import text
from engine.text.speech import SpeechTokens
from engine.text.template import load_template
from engine.text.tokenizer import Tokenizer, needs_transformers
from toolkit.advice import refusal
from toolkit.launch import drafter_source, model_source, plan_model
from toolkit.plan import Plan
from toolkit.schema import GIB
from toolkit.target import Target

log = logging.getLogger(__name__)

AMPLE_MEMORY = 4096 * GIB
UNCHECKED = "The %s of %s cannot be checked here, as that takes %s. `bundle install --activate` will tell."


def require_servable(target: Target) -> None:
    """Fetches the weights, once the plan has shown that they are wanted."""
    plan = _plan(target)
    config, weights = plan.config, plan.config.load_format != "dummy"
    if drafter := drafter_source(target.settings):
        config = replace(config, speculative_draft_model_path=str(drafter.fetch(weights, tokenizer=False)))
    _check_model(target, config, target.settings.chat_template)
    for further in plan.also:
        _check_model(further.target, further.config, chosen_template=None)


def _plan(target: Target) -> Plan:
    """Its fit counts only against a limit that will hold on the board: a named board's, or --memory."""
    settings = target.settings
    named_board = settings.board is not None
    if not (named_board or settings.memory):
        target = replace(target, settings=settings.model_copy(update={"memory": AMPLE_MEMORY}))
    plan = plan_model(replace(target, on_board=False))
    if not plan.fits and (named_board or plan.budget.limit == settings.memory):
        raise refusal(plan)
    return plan


def _check_model(target: Target, config: EngineConfig, chosen_template: str | None) -> None:
    weights = config.load_format != "dummy"
    folder = model_source(target).fetch(weights, not config.skip_tokenizer_init)
    spec, config = read_spec(folder), replace(config, model_path=str(folder))
    tokenizer = None if config.skip_tokenizer_init else _read_tokenizer(folder)
    intake = Intake(config, spec, tokenizer)  # It reads the settings for sampling and for pictures.
    if tokenizer:
        _check_template(intake, tokenizer, chosen_template)
        if spec.transcribes:
            SpeechTokens(tokenizer)
    if spec.vision and not spec.hosted:
        read_levels(folder, spec.vision)
    if weights:
        _check_weights(spec, config)
    if config.lora_paths:
        _check_adapters(spec, config)


def _read_tokenizer(folder: Path) -> Tokenizer | None:
    if needs_transformers(CheckpointFiles(folder)) and not find_spec("transformers"):
        log.warning(UNCHECKED, "tokenizer", folder, "transformers")
        return None
    return Tokenizer(folder)


def _check_template(intake: Intake, tokenizer: Tokenizer, chosen: str | None) -> None:
    """A server would start with one that fails only as it runs, and then refuse every chat."""
    if not (template := load_template(tokenizer, chosen)) or not intake.spec.generates:
        return
    greeting = [{"role": "user", "content": text("Hello.")}]
    try:
        Dialect(template).render(greeting, [], add_generation_prompt=True, variables={})
    except RequestError as error:
        cause = f"{tokenizer.files.folder} cannot chat. {error.cause}"
        raise OutpostError(cause, "Correct the template, or name another with --chat-template.") from error
    if intake.placer:
        intake.placer.warn_unless_shown(template)


def _check_weights(spec: ModelSpec, config: EngineConfig) -> None:
    if not spec.hosted:
        inspect_weights(spec, config.model_path)
    elif find_spec("torch") and find_spec("transformers"):
        from engine.hosted import inspect_model

        inspect_model(spec, config)
    else:
        log.warning(UNCHECKED, "tensors", config.model_path, "torch and transformers")
    if drafter := read_drafter(spec, config):
        inspect_drafter(drafter)


def _check_adapters(spec: ModelSpec, config: EngineConfig) -> None:
    for name, adapter in zip(config.adapters, read_unmerged(spec, config).adapters, strict=True):
        original_norms(spec, config, name)
        for update in adapter.updates.values():
            read_matrix(update.down)
            read_matrix(update.up)
