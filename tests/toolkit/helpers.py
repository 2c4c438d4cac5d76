import hashlib
import json
import re
import signal
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from typer.testing import CliRunner

from engine.ops.cuda.pack import source_hash
from toolkit.cli.app import app
from toolkit.paths import data_root

ROOT = Path(__file__).parents[2]
SHAPES = ROOT / "benchmarks" / "shapes"
COMMAND = [sys.executable, "-m", "toolkit"]


def run(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def report(*arguments, status=0):
    result = run(*arguments, "--json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def refusal(*arguments, status=1):
    """What a command that must fail says."""
    result = run(*arguments)
    assert result.exit_code == status, result.output
    assert "Fix: " in result.stderr and "Traceback" not in result.stderr
    return result.stderr


def cubin_architecture(path):
    header = Path(path).read_bytes()[:52]
    assert header[:4] == b"\x7fELF" and struct.unpack_from("<H", header, 18) == (190,)  # EM_CUDA
    # CUDA's ELF ABI 8 moved the architecture from the first byte of the flags to the second.
    return header[48] if header[8] < 8 else header[49]


def write_pack(folder, architectures=("87",), cuda="12.6", **overrides):
    """A pack with a true manifest, whose files hold no code."""
    ptx = architectures[0].rstrip("af")
    names = [*(f"sm_{name}/op.cubin" for name in architectures), f"compute_{ptx}/op.ptx"]
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    manifest = {
        "format": 1,
        "source_hash": source_hash(data_root() / "kernels"),
        "cuda": cuda,
        "compiler": f"nvcc {cuda}",
        "architectures": architectures,
        "ptx": ptx,
        "files": {name: hashlib.sha256(name.encode()).hexdigest() for name in names},
    }
    (folder / "manifest.json").write_text(json.dumps(manifest | overrides))
    return folder


@contextmanager
def server_process(command):
    """Yields the process and its address, then checks that SIGTERM ends it well."""
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([*map(str, command), "--port", "0"], stdout=log, stderr=log)
        try:
            while not (address := re.search(r"Serving .* at (http://\S+)", Path(log.name).read_text())):
                assert process.poll() is None, Path(log.name).read_text()
                time.sleep(0.1)
            yield process, address[1]
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0, Path(log.name).read_text()
        finally:
            process.kill()
            process.wait()
