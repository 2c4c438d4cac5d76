import json
import os
import subprocess
import sys
from pathlib import Path

import engine


def test_a_short_soak(seeing_folder):
    command = [sys.executable, Path(__file__).parents[3] / "benchmarks/soak.py", seeing_folder, "--recipe", "cpu"]
    paths = [str(Path(engine.__file__).parents[1]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    result = subprocess.run([*command, "--requests", "150"], capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert report["sent"]["picture"] and report["outcomes"]["cancelled"] and report["preemptions"]
