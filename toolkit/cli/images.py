"""`pull`, `push`, and the image half of `build`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from toolkit.build import build_pack, export_pack, pack_spec
from toolkit.cli.options import Json, Only
from toolkit.cli.output import print_json
from toolkit.containers.build import Mirrors, build_context, build_image
from toolkit.containers.daemon import connect
from toolkit.containers.image import CPUS, Image, container_of, cpu_of, image_name
from toolkit.containers.registry import pull_image, push_image
from toolkit.runtime import choose_runtime
from toolkit.schema import UsageError
from toolkit.settings import Settings
from toolkit.target import Target, choose_target

Registry = Annotated[
    str | None, typer.Option(envvar="TOOLKIT_REGISTRY", help="Where images are kept, such as host:5000/team.")
]
ImageName = Annotated[str | None, typer.Option("--image", "--tag", help="The image. Default: the recipe's.")]
RecipeOnly = Annotated[Settings, Only(("recipe", "runtime"))]


def pull(
    settings: RecipeOnly,
    registry: Registry = None,
    force: Annotated[bool, typer.Option("--force", help="Take an image that is for another machine.")] = False,
    as_json: Json = False,
) -> None:
    """Fetch the recipe's image from a registry."""
    target = choose_target(settings, for_driver=not force)
    name = _remote_name(target, registry)
    _report(pull_image(connect(), target, name, for_here=not force, torch=_with_torch(target)), as_json)


def push(settings: RecipeOnly, registry: Registry = None, image: ImageName = None, as_json: Json = False) -> None:
    """Send the recipe's image to a registry."""
    target = choose_target(settings, for_driver=not settings.recipe)
    name = _remote_name(target, registry)
    _report(push_image(connect(), target, image, name, _with_torch(target)), as_json)


def make_image(
    target: Target,
    architectures: Sequence[str],
    cuda: str | None,
    compiler: str,
    overrides: dict[str, str | None],
    extras: Sequence[str],
    mirrors: Mirrors,
    tag: str | None,
    output: Path | None,
    as_json: bool,
) -> None:
    """`overrides` are for the recipe's container section. What can be refused is refused before any compiling."""
    recipe = target.recipe
    if recipe.older_driver and cuda and cuda.split(".")[0] == recipe.older_driver.cuda.split(".")[0]:
        recipe = recipe.model_copy(update=dict(recipe.older_driver))
    chosen = {name: value for name, value in overrides.items() if value}
    if "base_image" in chosen:
        chosen["driver_base_image"] = chosen["base_image"]
    if platform := chosen.get("platform"):
        if cpu_of(platform) not in CPUS.values():
            raise UsageError(f"Cannot build for {platform!r}.", "Give --platform linux/arm64 or linux/amd64.")
        chosen["platform"] = f"linux/{cpu_of(platform)}"
    recipe = recipe.model_copy(update={"container": container_of(recipe).model_copy(update=chosen)})
    spec = pack_spec(target, architectures, cuda) if "cuda" in recipe.backends else None
    if (architectures or output) and not spec:
        raise UsageError(
            f"The recipe {recipe.name} uses no kernels.", "Leave out --arch and --output, or name a GPU's recipe."
        )
    extras = [name for text in extras for name in text.split(",")]
    torch = _with_torch(target) or any(name in recipe.extras for name in extras)  # Those are back ends of torch's.
    context = build_context(recipe, mirrors, extras, torch)
    daemon = connect()
    pack = build_pack(spec, compiler) if spec else None
    if pack and output:
        export_pack(pack, output.absolute())
    name = tag or image_name(recipe, torch=torch)
    _report(build_image(daemon, recipe, context, pack, name, torch, video="video" in extras), as_json)


def _remote_name(target: Target, registry: str | None) -> str:
    if not registry:
        fix = "Pass --registry or set TOOLKIT_REGISTRY. To make the image here instead: toolkit build --image"
        raise UsageError("No registry was named, and Outpost has no public one.", fix)
    return image_name(target.recipe, registry, _with_torch(target))


def _with_torch(target: Target) -> bool:
    return choose_runtime(target).name == "torch"


def _report(image: Image, as_json: bool) -> None:
    if as_json:
        print_json(image.as_json())
    else:
        print(image.name)
