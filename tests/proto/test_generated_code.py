import os
import subprocess
from pathlib import Path

from tests.support.programs import BIN

ROOT = Path(__file__).parents[2]


def test_the_committed_code_is_what_the_protos_generate(tmp_path):
    env = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run([ROOT / "scripts/generate-protos", tmp_path], cwd=ROOT, env=env, check=True)
    fresh, committed = (
        {path.name: path.read_text() for path in folder.rglob("*_pb2*.py*") if path.suffix != ".pyc"}
        for folder in (tmp_path, ROOT / "proto")
    )
    assert fresh and fresh == committed, "Run `make proto`."
