"""Chooses among GGUF files, and puts together the folder that stands for them."""

import json
import logging
import re
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from engine.errors import OutpostError
from engine.specs.assembly import Assembly
from engine.specs.files import (
    CONFIG,
    GENERATION_CONFIG,
    GGUF_LISTING,
    PREPROCESSOR_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    CheckpointFiles,
)
from engine.specs.repository import Folder, Repository

log = logging.getLogger(__name__)

HEADER_BYTES = 24 << 20
"""What is fetched of a file for a plan. It must hold a vocabulary of 262,144 tokens and their merges."""
DESCRIPTION_VERSION = 2
"""Raise it when the same files are to be described otherwise."""
PROJECTOR_TYPES = ("f16", "bf16", "q8_0", "f32")
"""In order of preference."""

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
_TYPE = re.compile(r"[-._]((?:ud-)?(?:i?q\d\w*|b?fp?16|fp?32|tq\d\w*|mxfp4\w*))(?=\.gguf$)", re.IGNORECASE)


def choose_gguf(origin: Folder, wanted: str | None) -> list[str]:
    """The parts of the model that `wanted` names, by file or by type, and then its mmproj file if it has one."""
    names = list(filter(is_gguf, origin.names()))
    projectors = [name for name in names if is_projector(name) and name != wanted]
    models = sorted({_PART.sub("", name) for name in names if name not in projectors})
    matching = models
    if wanted:
        matching = [name for name in models if Path(name).name == _PART.sub("", wanted)]
        matching = matching or [name for name in models if _type_of(name) == wanted.lower()]
    if len(matching) != 1:
        way, choices = f"{origin.name}/", models
        if isinstance(origin, Repository):
            way, choices = f"{origin.name}:", [_type_of(name).upper() or name for name in models]
            choices = matching if wanted and matching else choices
        cause = "several GGUF files" if matching else f"no GGUF file for {wanted or 'a language model'}"
        fix = f"Name one, as in {way}{choices[0]}. It has: {', '.join(choices)}." if choices else "Check the name."
        raise OutpostError(f"{origin.name} has {cause}.", fix)
    parts = [name for name in names if _PART.sub("", name) == matching[0]]
    if (numbered := _PART.search(parts[0])) and int(numbered[1]) != len(parts):
        raise OutpostError(f"{origin.name} has {len(parts)} of the parts of {parts[0]}.", "Put all of them together.")
    if len({_stem(name) for name in models}) > 1:
        projectors = _own_projectors(origin, matching[0], projectors)
    ranks = {kind: rank for rank, kind in enumerate(PROJECTOR_TYPES)}
    return parts + sorted(projectors, key=lambda name: ranks.get(_type_of(name), len(ranks)))[:1]


def _own_projectors(origin: Folder, model: str, projectors: list[str]) -> list[str]:
    """Among files of many names. A repository has one model, with such things as its drafts and calibration data."""
    named = [name for name in projectors if _stem(name) == _stem(model)]
    if named or not isinstance(origin, Repository):
        return named
    return [name for name in projectors if _stem(name) in ("", "model")]


def is_gguf(name: str) -> bool:
    """On a USB drive or in an archive, macOS puts a `._` file beside each."""
    return name.lower().endswith(".gguf") and not Path(name).name.startswith("._")


def is_projector(name: str) -> bool:
    return "mmproj" in name.lower()


def assemble_gguf(origin: Folder, names: list[str], home: Path, may_download: bool) -> Path | None:
    """Files that are still on the hub are described from their beginnings."""
    paths = [origin.folder / name for name in names]
    assembly = Assembly(home, paths[0])
    files, here = CheckpointFiles(assembly.folder), [path for path in paths if path.exists()]
    stamp = [DESCRIPTION_VERSION, *names, *(f"{path.stat().st_size} {path.stat().st_mtime_ns}" for path in here)]
    if files.gguf_listing().get("stamp") == stamp:
        return assembly.folder
    if here != paths and not may_download:
        return None
    if missing := [name for name in ("gguf", "tokenizers") if find_spec(name) is None]:
        raise OutpostError(f"Reading {paths[0].name} needs {missing[0]}.", f"Run: pip install {' '.join(missing)}")
    with assembly.changing(), tempfile.TemporaryDirectory(dir=assembly.folder) as scratch:
        readable = [
            _beginning(origin, name, Path(scratch)) if isinstance(origin, Repository) and path not in here else path
            for name, path in zip(names, paths, strict=True)
        ]
        described = _describe(readable)
        used = {file for _, file, *_ in described[GGUF_LISTING]["tensors"]}
        sizes = {path.name: path.stat().st_size for path in readable if path.name in used}
        described[GGUF_LISTING] |= {"stamp": stamp, "sizes": sizes}
        assembly.link({path.name: path for path in paths if path.name in used})
        for name in sorted(described, key=GGUF_LISTING.__eq__):  # The listing comes last, and vouches for the rest.
            content = described[name]
            Path(scratch, name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
            Path(scratch, name).replace(assembly.folder / name)
    return assembly.folder


def _beginning(origin: Repository, name: str, scratch: Path) -> Path:
    """A sparse file of the right size."""
    (data, size), path = origin.beginning(name, HEADER_BYTES), scratch / Path(name).name
    with path.open("wb") as file:
        file.write(data)
        file.truncate(size)
    return path


def _describe(paths: list[Path]) -> dict[str, Any]:
    """The content of each of transformers' files."""
    from engine.specs.gguf import decoder, tower, vocabulary
    from engine.specs.gguf.header import AGAIN, read_header
    from engine.specs.gguf.listing import list_decoder, quantization_config

    projector = paths[-1:] if len(paths) > 1 and is_projector(paths[-1].name) else []
    header = read_header([path for path in paths if path not in projector])
    settings, seeing = header.settings, read_header(projector) if projector else None
    described: dict[str, Any] = {}
    try:
        config = decoder.decoder_config(header)
        listing = list_decoder(header, config)
        if quantization := quantization_config(listing):
            config["quantization_config"] = quantization
        described[TOKENIZER] = vocabulary.build_tokenizer(settings).to_str()
        described[TOKENIZER_CONFIG] = vocabulary.tokenizer_config(settings)
        described[GENERATION_CONFIG] = vocabulary.generation_config(settings)
        if seeing and tower.is_supported(seeing):
            log.info("Pictures go through %s.", projector[0].name)
            config = tower.add_tower(seeing, config, settings["tokenizer.ggml.tokens"], listing)
            described[PREPROCESSOR_CONFIG] = tower.processor_config(seeing)
        elif seeing:
            log.warning("The model takes text alone, as the tower in %s is not supported.", projector[0].name)
    except OutpostError as error:
        raise OutpostError(f"{paths[0].name}: {error.cause}", error.fix) from error
    except Exception as error:  # Any value may have any type, and `tokenizers` raises nothing narrower.
        problem = f"lacks {error}" if isinstance(error, KeyError) else f"holds an unusable value: {error}"
        raise OutpostError(f"{paths[0].name} {problem}.", AGAIN) from error
    licence = {"license": settings.get("general.license"), "license_name": settings.get("general.license.name")}
    described["README.md"] = f"---\n{json.dumps(licence)}\n---\n"
    return described | {CONFIG: config, GGUF_LISTING: listing.as_json()}


def _type_of(name: str) -> str:
    found = _TYPE.search(name)
    return found[1].lower() if found else ""


def _stem(name: str) -> str:
    """What the files of one model have in common."""
    return re.sub(r"mmproj|\.gguf$|[-._]", "", _TYPE.sub("", Path(name).name).lower())
