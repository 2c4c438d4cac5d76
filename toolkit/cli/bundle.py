import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from toolkit.cli.container import NetworkMode, StoreFolder
from toolkit.cli.images import ImageName, Registry
from toolkit.cli.options import Json, Model, Only, command
from toolkit.cli.output import print_json, table
from toolkit.containers import activation
from toolkit.containers.activation import Activation
from toolkit.containers.blobs import Blobs
from toolkit.containers.bundle import create_bundle, verify_blobs
from toolkit.containers.description import Network
from toolkit.containers.installer import read_installer
from toolkit.containers.manifest import Manifest, read_manifest
from toolkit.containers.status import read_status
from toolkit.containers.store import Store
from toolkit.containers.trial import TRIAL_SECONDS
from toolkit.schema import format_size
from toolkit.settings import Settings, flag

log = logging.getLogger(__name__)

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Carry a deployment to a machine with no network.")
RESTART = "Start it, or restart what serves now, with: toolkit serve --bundle --detach"
NO_LICENCE = "not stated: check the model's terms before you pass it on"
SERVING = "It has answered, and serves now."

Activate = Annotated[
    bool, typer.Option("--activate", help="Start it in place of the running one, which returns unless this answers.")
]
Timeout = Annotated[int, typer.Option(min=1, help="With --activate: the seconds that it has to load and answer.")]
Address = Annotated[Settings, Only(("host", "port", "api_key"))]


@app.command()
@command
def create(
    settings: Settings,
    output: Annotated[Path, typer.Option(help="A new folder.")],
    model: Model = None,
    since: Annotated[Path | None, typer.Option(help="An earlier bundle, whose files are left out.")] = None,
    image: ImageName = None,
    registry: Registry = None,
    as_json: Json = False,
) -> None:
    """Gather the image, the models and the settings in a folder."""
    _report(*create_bundle(settings, output, since, image, registry), f"Written to {output}.", as_json)


@app.command()
@command
def verify(
    bundle: Annotated[Path | None, typer.Argument(help="A bundle's folder. Default: the installed one.")] = None,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Check every byte of a bundle."""
    if bundle:
        bundle_id, manifest, _ = read_manifest(bundle)
        read_installer(bundle)
        verify_blobs(Blobs(bundle / "blobs"), manifest.carried, f"The bundle {bundle}")
    else:
        release = Store(store).current()
        release.check()
        bundle_id, manifest = release.id, release.manifest
    _report(bundle_id, manifest, "Every file matches its checksum.", as_json)


@app.command()
@command
def install(
    bundle: Annotated[Path, typer.Argument(help="A bundle's folder.")],
    settings: Address,
    activate: Activate = False,
    timeout: Timeout = TRIAL_SECONDS,
    network: NetworkMode = None,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Make a bundle this machine's deployment. The last one that answered is kept."""
    release = activation.install(Store(store), bundle, _activation(activate, settings, network, timeout))
    _report(release.id, release.manifest, f"Installed. {SERVING if activate else RESTART}", as_json)


@app.command()
@command
def rollback(
    settings: Address,
    activate: Activate = False,
    timeout: Timeout = TRIAL_SECONDS,
    network: NetworkMode = None,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Return to the previous bundle."""
    release = activation.roll_back(Store(store), _activation(activate, settings, network, timeout))
    _report(release.id, release.manifest, f"Rolled back. {SERVING if activate else RESTART}", as_json)


@app.command()
@command
def status(store: StoreFolder = None, as_json: Json = False) -> None:
    """Show which bundle serves, which are installed, and the last that failed."""
    _report_status(read_status(Store(store)), as_json)


@app.command()
@command
def recover(store: StoreFolder = None, as_json: Json = False) -> None:
    """Finish or undo an activation that was cut short. The next one does so too."""
    activation.settle(installed := Store(store))
    _report_status(read_status(installed), as_json)


def _activation(wanted: bool, settings: Settings, network: Network | None, seconds: int) -> Activation | None:
    if wanted:
        return Activation(settings, network, seconds)
    if network or seconds != TRIAL_SECONDS or {"host", "port"} & settings.given().keys():
        log.warning("Nothing is started without --activate, so no address or time limit applies.")
    return None


def _report_status(facts: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(facts)
        return
    rows = [("store", facts["store"])]
    for server in facts["servers"]:
        words = [server["state"]]
        if server["state"] == "running":
            words.append("healthy" if server["healthy"] else "not healthy")
        if server["on_trial"]:
            words.append("on trial (if no install is at work, run `toolkit bundle recover`)")
        rows.append(("server", f"{server['bundle']} in {server['container']}: {', '.join(words)}"))
    if not facts["servers"]:
        rows.append(("server", f"unknown. {facts['engine_error']}" if facts["engine_error"] else "none"))
    for role in ("current", "previous"):
        if bundle := facts[role]:
            about = bundle.get("error") or f"{bundle['model']}, created {bundle['created']}"
            rows.append((role, f"{bundle['id']}: {about}"))
        else:
            rows.append((role, "none"))
    if answered := facts["answered"]:
        rows.append(("answered", f"{answered['id']} at {answered['at']}"))
    if failed := facts["failed"]:
        rows.append(("failed", f"{failed['id']} at {failed['at']}. {failed['cause']}"))
        rows += [("", line) for line in failed["log"]]
    print(table(rows))


def _report(bundle_id: str, manifest: Manifest, outcome: str, as_json: bool) -> None:
    facts = manifest.as_json(bundle_id)
    if as_json:
        print_json(facts)
        return
    facts["size"] = format_size(facts.pop("size_bytes"))
    facts["licence"] = manifest.licence or NO_LICENCE
    del facts["extras"]
    rows = [(name, value or "") for name, value in facts.items()]
    for extra in manifest.extras:
        named = extra.model if extra.name in (None, extra.model) else f"{extra.name}={extra.model}"
        rows.append((flag(extra.setting), f"{named}; licence: {extra.licence or NO_LICENCE}"))
    print(table(rows), outcome, sep="\n")
