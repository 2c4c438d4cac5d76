"""The last step of an image's build: it fails unless the pack and the server load, and any torch suits the recipe."""

import importlib
import os
import re
import sys

from engine.errors import OutpostError
from toolkit.build import find_pack
from toolkit.host.software import installed_torch
from toolkit.install import IMAGE_RUNTIMES, torch_problem
from toolkit.settings import read_settings
from toolkit.target import choose_target


def confirm() -> None:
    target = choose_target(read_settings({}), for_driver=False)
    find_pack(target)
    if os.environ[IMAGE_RUNTIMES] == "driver":
        for module in ("engine.server.run", "engine.ops.cuda.backend", "engine.device.driver"):
            importlib.import_module(module)
        return
    if problem := torch_problem(target, installed_torch()):
        raise problem
    try:
        for module in ("torch", "engine.server.run"):
            importlib.import_module(module)
    except (ImportError, OSError) as error:
        if not re.search(r"lib(cuda|nvrm\w*|nvdla\w*)\.so", str(error)):
            raise
        print(f"torch was not imported, as the driver's libraries come only when a container starts: {error}")


if __name__ == "__main__":
    try:
        confirm()
    except OutpostError as error:
        sys.exit(str(error))
