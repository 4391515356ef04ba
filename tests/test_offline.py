"""The commands of docs/offline.md, as they stand there. `nox -s offline` runs this."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from lab import ROOT

NODE_PYTHON = os.environ.get("NODE_PYTHON")
pytestmark = pytest.mark.skipif(not NODE_PYTHON, reason="needs the environment of nox -s offline")

LIST = (
    "import importlib.metadata as m; print(sorted((d.name, d.version) for d in m.distributions()))"
)
NUMPY = "import numpy; print(numpy.__file__)"


@pytest.mark.timeout(600)
def test_the_recipe_installs_beside_existing_packages_and_changes_none(lab, tmp_path_factory):
    page = (ROOT / "docs" / "offline.md").read_text()
    make, install, test = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    clone = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "gpusched", clone / "gpusched")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, clone)
    subprocess.run(["bash", "-ec", make], cwd=clone, check=True)
    bundle = Path(shutil.copy(clone / "gpusched-wheels.tar", lab.path))
    print(f"The bundle has {bundle.stat().st_size / 1e6:.1f} MB.")
    assert bundle.stat().st_size < 50e6

    def ask(python, code):
        return lab.spawn(python, "-c", code).finish().out

    lab.env = {name: value for name, value in lab.env.items() if not name.startswith("PIP_")}
    lab.env |= {"PIP_CONFIG_FILE": os.devnull, "PYTHONPATH": ""}
    lab.env["PATH"] = os.pathsep.join([os.path.dirname(NODE_PYTHON), lab.env["PATH"]])
    packages, numpy = ask(NODE_PYTHON, LIST), ask(NODE_PYTHON, NUMPY)
    lab.spawn("bash", "-ec", install).finish()
    assert ask(NODE_PYTHON, LIST) == packages
    assert ask(lab.path / "gpusched-env/bin/python", NUMPY) == numpy

    has_torch = "'torch'" in packages
    if not has_torch:
        lab.machine(1)
        lab.env["PYTHONPATH"] = f"{ROOT}/tests/support/fake_torch:{ROOT}/tests/support/fake_nvml"
    has_gpu = not has_torch or shutil.which("nvidia-smi")
    out = lab.spawn("bash", "-ec", test).finish(0 if has_gpu else 1).out
    print(out)
    assert "(Python 3.12." in out
    assert re.search(r"compute-torch: .*torch \d" if has_torch else "pass  compute-torch", out)
