"""The wheel, as it is outside the checkout."""

import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.build import build_wheel

CLIENT = """
import sys
sys.path.insert(0, sys.argv[1])
sys.modules.update(dict.fromkeys(["torch", "transformers", "numba", "numpy", "fakeredis", "psutil"]))
import genq, genq.cli.main
assert genq.__file__.startswith(sys.argv[1])
with genq.Client(sys.argv[2], model="any") as client:
    print(client.submit("Hi").cancel())
sys.argv = ["genq", "run", "Hi"]
genq.cli.main.main()
"""


def test_the_wheels_client_works_without_the_worker_extra(tmp_path, monkeypatch, redis_url):
    monkeypatch.chdir(Path(__file__).parents[2])
    zipfile.ZipFile(tmp_path / build_wheel(str(tmp_path))).extractall(tmp_path / "site")
    command = [sys.executable, "-c", CLIENT, str(tmp_path / "site"), redis_url]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (ran.stdout, ran.returncode) == ("True\n", 1)
    assert "worker extra" in ran.stderr and "Traceback" not in ran.stderr
