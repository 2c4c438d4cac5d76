"""The bundle format. A bundle is a folder: manifest.json, its checksum in manifest.sha256, and blobs/.

The image is stored as the members of `docker save`'s archive, so that a later bundle can leave out unchanged layers.
"""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ValidationError

from engine.errors import OutpostError
from toolkit.containers.blobs import Blob, Digest, write_atomically
from toolkit.containers.image import Traits
from toolkit.host.machine import Machine
from toolkit.schema import Strict

FORMAT = 1
MANIFEST = "manifest.json"
CHECKSUM = "manifest.sha256"
RECIPE = "recipe.yaml"
TEMPLATE = "chat-template.jinja"
COPY_AGAIN = "Copy the bundle again, or create it again. What is installed is unchanged."


def _stays_inside(name: str) -> str:
    if "\0" in name or {"", ".", ".."} & set(name.split("/")):
        raise ValueError(f"the name {name!r} leads out of its folder")
    return name


def _is_ours(name: str) -> str:
    if name not in (RECIPE, TEMPLATE) and not (name.startswith("model/") and name.count("/") == 1):
        raise ValueError(f"the name {name!r} has no place in a bundle")
    return name


Name = Annotated[str, AfterValidator(_stays_inside)]


class SavedImage(Strict):
    name: str
    id: Digest
    cpu: str
    labels: dict[str, str]
    files: dict[Name, Blob]
    links: dict[Name, Name]
    """Docker stores a repeated layer as a link to the first. Both names are from the archive's root."""


class Manifest(Strict):
    format: Literal[1]
    created: str
    recipe: str
    board: str | None
    model: str
    licence: str | None
    settings: dict[str, Any]
    files: dict[Annotated[Name, AfterValidator(_is_ours)], Blob]
    image: SavedImage
    since: str | None = None
    """The bundle that has what this one leaves out."""
    omitted: tuple[Digest, ...] = ()

    @property
    def blobs(self) -> dict[Blob, str]:
        """Each with a name for messages."""
        return {blob: f"the image's {name}" for name, blob in self.image.files.items()} | {
            blob: name for name, blob in self.files.items()
        }

    @property
    def carried(self) -> dict[Blob, str]:
        return {blob: name for blob, name in self.blobs.items() if blob.sha256 not in self.omitted}

    @property
    def traits(self) -> Traits:
        return Traits.read(self.image.name, self.image.labels, self.image.cpu)

    def require_fit(self, machine: Machine) -> None:
        fix = "Create a bundle with the --recipe and --board that `toolkit env` shows here."
        self.traits.require_fit(machine, f"The bundle, made for the recipe {self.recipe},", fix)

    def as_json(self, bundle_id: str) -> dict[str, Any]:
        facts = self.model_dump(include={"created", "recipe", "board", "model", "licence", "since"})
        sizes = {"size_bytes": sum(blob.size for blob in self.carried)}
        return {"id": bundle_id, **facts, "version": self.traits.version, "image": self.image.name, **sizes}


def write_manifest(folder: Path, content: bytes) -> str:
    """Returns the bundle's id. The manifest comes last, as it is what makes the folder a bundle."""
    digest = hashlib.sha256(content).hexdigest()
    write_atomically(folder / CHECKSUM, f"{digest}  {MANIFEST}\n".encode())
    write_atomically(folder / MANIFEST, content)
    return digest[:12]


def read_manifest(folder: Path) -> tuple[str, Manifest, bytes]:
    """The bundle's id, its manifest, and that as it was written."""
    if not (folder / MANIFEST).is_file():
        fix = "Give the folder that `toolkit bundle create` wrote. If that or the copy was cut short, run it again."
        raise OutpostError(f"{folder} is not a bundle: it has no {MANIFEST}.", fix)
    content = (folder / MANIFEST).read_bytes()
    digest = hashlib.sha256(content).hexdigest()
    if not (folder / CHECKSUM).is_file() or (folder / CHECKSUM).read_bytes() != f"{digest}  {MANIFEST}\n".encode():
        raise OutpostError(f"The bundle {folder} is damaged: {MANIFEST} does not match {CHECKSUM}.", COPY_AGAIN)
    try:
        values = json.loads(content)
        if isinstance(values, dict) and values.get("format", FORMAT) != FORMAT:
            cause = f"The bundle {folder} has format {values['format']}; this release reads format {FORMAT}."
            raise OutpostError(cause, "Upgrade Outpost on this machine.")
        return digest[:12], Manifest.model_validate(values), content
    except ValueError as error:
        fault = error.errors()[0] if isinstance(error, ValidationError) else None
        detail = f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" if fault else error
        raise OutpostError(f"The bundle {folder} has a faulty {MANIFEST}: {detail}.", COPY_AGAIN) from error
