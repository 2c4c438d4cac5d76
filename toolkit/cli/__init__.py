"""The `toolkit` command. One module per command: parse, call, print."""

import sys

from toolkit.paths import require_own_engine


def main() -> None:
    try:
        require_own_engine()
    except ImportError as error:
        sys.exit(f"Error: {error}")
    from toolkit.cli.app import app

    app(prog_name="toolkit")
