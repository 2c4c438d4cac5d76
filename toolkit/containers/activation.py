"""Changes which bundle is current and, if asked, which one serves."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from engine.errors import OutpostError
from toolkit.containers.daemon import Daemon, connect
from toolkit.containers.description import Network, is_folder
from toolkit.containers.extras import extras_of
from toolkit.containers.question import require_answers
from toolkit.containers.run import require_own_name
from toolkit.containers.serve import QUESTION_SECONDS, ContainerRequest, prepare_launch
from toolkit.containers.servers import Server, list_servers
from toolkit.containers.store import Release, Store
from toolkit.containers.trial import recover, run_trial
from toolkit.settings import Settings, flag
from toolkit.target import choose_target


@dataclass(frozen=True)
class Activation:
    asked: Settings
    network: Network | None
    seconds: int


def install(store: Store, bundle: Path, activation: Activation | None = None) -> Release:
    release, files = store.admit(bundle)
    daemon = connect()
    with store.locked():
        recover(daemon, store)
        _note_what_serves(daemon, store)
        store.add(daemon, bundle, release, files)
        _make_current(daemon, store, release, activation)
    return release


def roll_back(store: Store, activation: Activation | None = None) -> Release:
    store.previous()
    daemon = connect()
    with store.locked():
        recover(daemon, store)
        _note_what_serves(daemon, store)
        release = store.previous()
        release.check()
        release.ensure_image(daemon, checked=True)
        _make_current(daemon, store, release, activation)
    return release


def settle(store: Store) -> None:
    if store.folder.is_dir():
        with store.locked(wait=True):
            recover(connect(), store)


def _note_what_serves(daemon: Daemon, store: Store) -> None:
    """Compose starts a bundle with no trial, so it is asked now, before its place in the store is decided."""
    current, history = store.state().current, store.history()
    if current is None or (history.answered and history.answered.id == current):
        return
    for server in store.servers(daemon):
        if server.bundle == current and server.running:
            with suppress(OutpostError):
                require_answers(server.host, server.port, server.api_key, current, QUESTION_SECONDS)
                store.record(history.with_answer(current))


def _make_current(daemon: Daemon, store: Store, release: Release, activation: Activation | None) -> None:
    try:
        if activation:
            _activate(daemon, store, release, activation)
        else:
            store.make_current(release.id)
    finally:
        store.collect(daemon)


def _activate(daemon: Daemon, store: Store, release: Release, activation: Activation) -> None:
    """The new server keeps the flags and the key that the earlier one was given, so that its clients find it."""
    asked, network, devices = activation.asked, activation.network, None
    earlier = _earlier_server(daemon, store, choose_target(release.settings(asked)).settings.port)
    if earlier:
        _require_visible(earlier)
        asked, network = asked.over(earlier.chosen_settings()), network or earlier.network
        devices = earlier.variables.get("CUDA_VISIBLE_DEVICES")
    old = earlier if earlier and earlier.running else None
    launch = prepare_launch(daemon, ContainerRequest(asked, None, None, network, release, devices), old)
    require_own_name(daemon, launch.name)
    run_trial(daemon, store, launch, old, detach=True, seconds=activation.seconds)


def _require_visible(earlier: Server) -> None:
    """A bundle's installer sees little of the host."""
    for extra in extras_of(earlier.chosen_settings()):
        if is_folder(extra.path) and not Path(extra.path).exists():
            cause = f"{earlier.name} was given {flag(extra.setting)} {extra.path}, which cannot be seen from here."
            fix = "Use the machine's own `toolkit` command. Or remove that container, to start from the bundle alone."
            raise OutpostError(cause, fix)


def _earlier_server(daemon: Daemon, store: Store, port: int) -> Server | None:
    """The one on this port, or else the store's only one. A running one counts before any that is stopped."""
    on_port = [server for server in list_servers(daemon) if server.ours and server.name == f"outpost-{port}"]
    of_store = [server for server in store.servers(daemon) if server.ours]
    running = [server for server in on_port if server.running] or [server for server in of_store if server.running]
    if len(running) > 1:
        names = " and ".join(server.name for server in running)
        raise OutpostError(f"{names} all serve from {store.folder}.", "Give the --port of the one to replace.")
    candidates = running or on_port or of_store
    return max(candidates, key=lambda server: str(server.facts["Created"]), default=None)
