"""`serve --container` and `serve --bundle`. What can be refused is refused before anything large is fetched."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path

from engine.errors import OutpostError
from engine.server.config import ServerConfig, bind
from toolkit.advice import refusal
from toolkit.containers.choice import image_for
from toolkit.containers.daemon import Daemon, address, connect
from toolkit.containers.description import BUNDLE_LABEL, Launch, Network, absolute, plan_launch, require_readable
from toolkit.containers.extras import extras_of
from toolkit.containers.gpu import gpu_flags, needs_cdi
from toolkit.containers.history import Failure
from toolkit.containers.image import container_of
from toolkit.containers.manifest import MODEL
from toolkit.containers.question import require_answers
from toolkit.containers.registry import obtain_image
from toolkit.containers.run import clear_name, require_own_name, run_container
from toolkit.containers.servers import Server
from toolkit.containers.store import Release, Store
from toolkit.containers.trial import TRIAL_SECONDS, recover, run_trial
from toolkit.launch import further_sources, model_source, plan_model
from toolkit.settings import Settings
from toolkit.target import Target, choose_target

log = logging.getLogger(__name__)

QUESTION_SECONDS = 120


@dataclass(frozen=True)
class ContainerRequest:
    chosen: Settings
    """By the user."""
    image: str | None
    registry: str | None
    network: Network | None
    release: Release | None
    visible_devices: str | None = None
    """Stands in for CUDA_VISIBLE_DEVICES where that is not set."""

    @property
    def asked(self) -> Settings:
        return self.release.settings(self.chosen) if self.release else self.chosen


def rehearse(request: ContainerRequest) -> tuple[str, Launch]:
    """The engine's command and the container, as far as they can be told without asking the engine."""
    target, podman = choose_target(request.asked), "podman" in address()
    image = request.release.image_name if request.release else request.image
    image = image or image_for(target, request.registry)
    if (source := model_source(target)).name[0] not in "/.~" and source.cached() is None:
        log.info(
            "The container expects the model in the cache. A real run fetches it, as does: hf download %s", source.name
        )
    launch = _launch(request, target, image, podman=podman, rootless=podman and os.getuid() != 0, cdi=podman)
    return "podman" if podman else "docker", launch


def serve_in_container(request: ContainerRequest, detach: bool) -> Launch:
    target = choose_target(request.asked)
    container_of(target.recipe)
    daemon = connect()
    clear_name(daemon, target.settings.port)
    launch = prepare_launch(daemon, request)
    run_container(daemon, launch, detach)
    return _announce(daemon, launch, detach)


def serve_bundle(store: Store, request: ContainerRequest, detach: bool) -> Launch:
    """Serves the current bundle. A server of ours on its port gives way, and comes back if this does not answer."""
    daemon, started = connect(), None
    with store.locked(wait=True):
        recover(daemon, store)
        request = replace(request, release=store.current())
        port = choose_target(request.asked).settings.port
        found = require_own_name(daemon, f"outpost-{port}")
        if found and (old := Server(found)).running:
            launch = prepare_launch(daemon, _with_key_of(old, request), old)
            started = run_trial(daemon, store, launch, old, detach, TRIAL_SECONDS)
        else:
            clear_name(daemon, port)
            launch = prepare_launch(daemon, request)
    if not started:
        run_container(daemon, launch, detach, on_ready=lambda: _note_answer(store, launch))
    elif not detach:
        run_container(daemon, launch, detach, started)
    return _announce(daemon, launch, detach)


def _with_key_of(old: Server, request: ContainerRequest) -> ContainerRequest:
    """A server that was closed to strangers must not open because a flag was forgotten."""
    if request.asked.api_key or not old.api_key:
        return request
    log.info("The new server keeps the API key of %s. To serve with none, stop that first.", old.name)
    return replace(request, chosen=Settings(api_key=old.api_key).over(request.chosen))


def _note_answer(store: Store, launch: Launch) -> None:
    """With no other server to return to, this one goes on whatever it says."""
    bundle_id, failure = launch.labels[BUNDLE_LABEL], None
    try:
        require_answers(launch.host, launch.port, launch.api_key, bundle_id, QUESTION_SECONDS)
    except OutpostError as error:
        log.warning("The bundle %s does not answer. %s", bundle_id, error.cause)
        failure = Failure(id=bundle_id, cause=error.cause)
    try:
        with store.locked():
            history = store.history()
            store.record(history.with_failure(failure) if failure else history.with_answer(bundle_id))
    except (OutpostError, OSError) as error:
        cause = error.cause if isinstance(error, OutpostError) else error
        log.warning("Whether the bundle %s answers is not recorded. %s", bundle_id, cause)


def _announce(daemon: Daemon, launch: Launch, detach: bool) -> Launch:
    if detach:
        log.info("Its log: %s logs --follow %s\nTo stop it: %s stop %s", *(daemon.command, launch.name) * 2)
    return launch


def prepare_launch(daemon: Daemon, request: ContainerRequest, old: Server | None = None) -> Launch:
    """Checks and fetches all that the container needs. `old` is the server whose place it will take."""
    target, release = choose_target(request.asked), request.release
    cdi = needs_cdi(daemon, target.recipe)
    port_will_be_free = old is not None and old.port == target.settings.port
    with bind(ServerConfig(target.settings.host, 0 if port_will_be_free else target.settings.port)) as listener:
        host, free_port = listener.getsockname()[:2]
    listening = {"host": host, "port": target.settings.port or free_port}
    target = replace(target, on_board=True, settings=target.settings.model_copy(update=listening))
    log.info("Recipe %s: %s.", target.recipe.name, f"from the bundle {release.id}" if release else target.reason)
    if release:  # The image may be of another release than we are, so it does its own planning.
        release.manifest.require_fit(target.machine)
        release.check(contents=False)
        image, model = release.ensure_image(daemon), release.folder / MODEL
    else:
        if target.machine.gpu or target.recipe.device == "cpu":  # With no GPU, it is the image that gets refused.
            plan = plan_model(target)
            if not plan.fits:
                raise refusal(plan)
        settings = target.settings
        for source in (model_source(target), *further_sources(target).values()):
            source.fetch(weights=False, tokenizer=not settings.skip_tokenizer_init)  # These files choose the image.
        image = obtain_image(daemon, target, request.image, request.registry, for_here=True).name
        model = model_source(target).fetch(settings.load_format != "dummy", not settings.skip_tokenizer_init)
    extras = [extra.fetch(target.settings) for extra in extras_of(target.settings)]
    launch = _launch(request, target, image, podman=daemon.podman, rootless=daemon.rootless, cdi=cdi)
    require_readable(launch, [model, *extras])
    return launch


def _launch(
    request: ContainerRequest, target: Target, image: str, *, podman: bool, rootless: bool, cdi: bool
) -> Launch:
    from huggingface_hub.constants import HF_HUB_CACHE

    flags = gpu_flags(target.recipe, cdi)
    if flags and (visible := os.environ.get("CUDA_VISIBLE_DEVICES", request.visible_devices)) is not None:
        flags.append(("--env", f"CUDA_VISIBLE_DEVICES={visible}"))
    if podman:  # SELinux would otherwise hide both the devices and the mounted model.
        if rootless and flags:
            flags = [*(pair for pair in flags if pair[0] != "--group-add"), ("--group-add", "keep-groups")]
        flags.append(("--security-opt", "label=disable"))
    # JetPack's kernel lacks a module that Docker 28 needs to publish a port. Rootless Docker has no host network.
    network = request.network or ("bridge" if rootless and not podman else "host")
    cache: Path = absolute(target.settings.download_dir or HF_HUB_CACHE)
    launch = plan_launch(target, request.asked, image, flags, network, cache)
    if request.release:
        launch = request.release.mark(launch, request.chosen)
    # A rootless engine maps the container's root to the user who runs it, and everybody else to strangers.
    return replace(launch, user="0:0") if rootless else launch
