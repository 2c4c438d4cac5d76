"""Moves images to and from a registry, and gets the one that a recipe needs by the cheapest way."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import toolkit
from engine.errors import OutpostError
from toolkit.build import build_pack, pack_spec
from toolkit.containers.build import Mirrors, build_context, build_image
from toolkit.containers.choice import needs_pyav, needs_torch
from toolkit.containers.daemon import Daemon, DaemonError, checked, explained, split_name
from toolkit.containers.image import Image, Traits, container_of, find_image, image_name
from toolkit.containers.progress import Progress
from toolkit.target import Target

log = logging.getLogger(__name__)

OTHER_IMAGE = "Leave out --recipe, or build this machine's own image: toolkit build --image"
ABSENT = r"manifest unknown|manifest for .* not found|name unknown|no matching manifest|: not found$"


def pull_image(daemon: Daemon, target: Target, name: str, for_here: bool = True, torch: bool = False) -> Image:
    """An image that is refused does not stay."""
    if for_here:
        fix = f"{OTHER_IMAGE}. To fetch it for another machine: toolkit pull --force"
        Traits.wanted(target.recipe).require_fit(target.machine, f"The recipe {target.recipe.name}'s image", fix)
    action, fix = f"Cannot pull {name}", "Check the name, or publish it: toolkit build --image && toolkit push"
    log.info("Pulling %s.", name)
    with _undone_on_failure(daemon, name), explained(action, fix):
        platform = container_of(target.recipe).platform
        events = daemon.api.pull(*split_name(name), stream=True, decode=True, platform=platform)
        _show(checked(events, action, fix), "Downloading")
        if (image := find_image(daemon, name)) is None:
            raise OutpostError(f"{action}: the transfer was cut.", "Pull again.")
        return _accept(image, target, for_here, torch)


def push_image(daemon: Daemon, target: Target, source: str | None, name: str, torch: bool) -> Image:
    local = source or image_name(target.recipe, torch=torch)
    image = (
        find_image(daemon, source)
        if source
        else _find_serving(daemon, [local, name, *_names(target, None, torch)], torch)
    )
    if image is None:
        raise OutpostError(
            f"The engine has no image {local}.", "Build it with the same --recipe: toolkit build --image"
        )
    image.traits.require_recipe(target.recipe, image.name, torch)
    if image.traits.version != toolkit.__version__:
        cause = f"{image.name} holds Outpost {image.traits.version}, but its name would say {toolkit.__version__}."
        raise OutpostError(cause, "Build it again: toolkit build --image")
    log.info("Pushing %s.", name)
    action, fix = f"Cannot push {name}", "See that the registry takes uploads, then push again."
    with _undone_on_failure(daemon, name), explained(action, fix):
        daemon.tag(image.id, name)
        _show(checked(daemon.api.push(*split_name(name), stream=True, decode=True), action, fix), "Pushing")
    return Image(name, image.id, image.size, image.traits)


def obtain_image(daemon: Daemon, target: Target, named: str | None, registry: str | None, for_here: bool) -> Image:
    """Finds, pulls or builds. A registry that fails, as opposed to one that lacks the image, is an error."""
    torch = needs_torch(target)
    local, remote = image_name(target.recipe, torch=torch), registry and image_name(target.recipe, registry, torch)
    # An image built without the pack that its recipe asks for must not be found by later runs that want one.
    own = f"{local}-nopack" if target.settings.disable_kernel_pack and target.recipe.device == "cuda" else local
    candidates = [*_names(target, None, torch), *_names(target, registry, torch), own]
    if image := find_image(daemon, named) if named else _find_serving(daemon, candidates, torch):
        return _accept(image, target, for_here, torch)
    if named:
        if "/" not in named:
            raise OutpostError(f"The engine has no image {named}.", f"Build it: toolkit build --image --tag {named}")
        return pull_image(daemon, target, named, for_here, torch)
    if remote:
        try:
            return pull_image(daemon, target, remote, for_here, torch)
        except DaemonError as error:
            if not re.search(ABSENT, error.message):
                raise
            log.info("The registry has no %s.", remote)
    if for_here:
        Traits.wanted(target.recipe).require_fit(target.machine, f"The recipe {target.recipe.name}", OTHER_IMAGE)
    video = needs_pyav(target)
    context = build_context(target.recipe, Mirrors(), ["video"] if video else [], torch)
    pack = build_pack(pack_spec(target)) if "cuda" in target.recipe.backends else None
    return build_image(daemon, target.recipe, context, pack, own, torch, video)


def _names(target: Target, registry: str | None, torch: bool) -> list[str]:
    """Of both of the recipe's images, the wanted one first."""
    return [image_name(target.recipe, registry, torch), image_name(target.recipe, registry, not torch)]


def _find_serving(daemon: Daemon, names: list[str], torch: bool) -> Image | None:
    """An image with torch serves either runtime, whatever its name."""
    images = (find_image(daemon, name) for name in dict.fromkeys(names))
    return next((image for image in images if image and (image.traits.torch or not torch)), None)


@contextmanager
def _undone_on_failure(daemon: Daemon, name: str) -> Iterator[None]:
    """Gives the name back to the image that had it. Docker's containerd store drops an image that has no name."""
    held = f"outpost-held:{os.getpid()}" if daemon.inspect("image", name) else None
    if held:
        daemon.tag(name, held)
    try:
        yield
    except OutpostError:
        if daemon.inspect("image", name):
            _untag(daemon, name)
        if held:
            daemon.tag(held, name)
        raise
    finally:
        if held:
            _untag(daemon, held)


def _untag(daemon: Daemon, name: str) -> None:
    """An image goes with its last name, unless a container uses it."""
    try:
        with explained(f"The name {name} stays"):
            daemon.api.remove_image(name)
    except DaemonError as error:
        log.warning("%s", error.cause)


def _accept(image: Image, target: Target, for_here: bool, torch: bool) -> Image:
    if for_here:
        image.traits.require_fit(target.machine, image.name, OTHER_IMAGE)
    image.traits.require_recipe(target.recipe, image.name, torch)
    if not image.traits.video and needs_pyav(target):
        fix = "Build it again with the same --recipe: toolkit build --image --with video"
        raise OutpostError(f"{image.name} has no PyAV, which a model of speech needs to read sound.", fix)
    return image


def _show(events: Iterable[dict[str, Any]], transfer: str) -> None:
    """Adds up the layers. `transfer` is the engine's word for one that is under way."""
    layers: dict[str, tuple[int, int]] = {}
    with Progress(transfer) as progress:
        for event in events:
            layer, status, detail = event.get("id", ""), event.get("status"), event.get("progressDetail") or {}
            if status == transfer and "current" in detail:
                layers[layer] = detail["current"], max(detail.get("total", 0), detail["current"])
            elif status in ("Download complete", "Pushed") and layer in layers:
                layers[layer] = layers[layer][1], layers[layer][1]
            progress.total = sum(total for _, total in layers.values())
            progress.advance(sum(done for done, _ in layers.values()) - progress.done)
