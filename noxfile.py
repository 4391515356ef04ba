"""`nox` runs the checks that every change must pass. The other sessions are run by name."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import nox

nox.options.sessions = [
    *["lint", "tests", "slow", "frameworks"],
    *["oldest", "newest", "package", "offline", "cluster"],
]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

ROOT = Path(__file__).parent
OLDEST_PYTHON, NEWEST_PYTHON = "3.10", "3.14"
# A small CPU build of each, so that the tests need no CUDA download.
FRAMEWORKS = ["torch==2.13.0", "tensorflow-cpu", "scikit-learn"]
INTEGRATIONS = [
    *["optuna-integration", "lightning", "xgboost-cpu", "lightgbm", "hydra-core"],
    *["ipykernel", "nbclient", "jax", "transformers", "accelerate", "wandb"],
    *["mlflow-skinny", "pandas"],
]
OPTIONAL = ["cmaes", "scipy", "joblib", "psycopg2-binary"]
PLAIN = "not frameworks and not cluster and not gpu"
IN_PARALLEL = ["-n", "auto", "--maxprocesses", "8", "--dist", "worksteal"]
BENCHMARKS = [
    *["speed", "scale", "state", "commands", "users_code", "views", "nodes"],
    *["packing_simulated", "packing_stand_in", "packing_decision"],
    *["elastic_simulated", "elastic_stand_in", "files", "early_stop_torch"],
]
CORE_TESTS = [
    "run",
    "library",
    "optuna",
    "unchanged",
    "resume",
    "start_methods",
    "formats",
    "stored_runs",
    "brute_force",
    "integrity",
    "leftovers",
    "patches",
]


@nox.session
def lint(session: nox.Session) -> None:
    tools = "ruff", "mypy", "import-linter>=2.18", "types-psutil", "types-PyYAML"
    session.install("--no-compile", "-e", ".[hydra]", *tools)  # the dependencies are only read
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")


@nox.session
def tests(session: nox.Session) -> None:
    session.install("-e", ".[test,report]", *OPTIONAL)
    _compile(session)
    session.run("pytest", *IN_PARALLEL, "-m", f"not slow and {PLAIN}", *session.posargs)


@nox.session
def slow(session: nox.Session) -> None:
    """The longest tests, and those that need a browser or the dashboard."""
    session.install("-e", ".[test,report]", *OPTIONAL, "playwright", "optuna-dashboard")
    _compile(session)
    session.run("pytest", *IN_PARALLEL, "-m", f"slow and {PLAIN}", *session.posargs)


@nox.session
def frameworks(session: nox.Session) -> None:
    """PyTorch, TensorFlow, Lightning, Jupyter and the like, in real trials."""
    session.install("-e", ".[test,report,tensorboard]", *FRAMEWORKS, *INTEGRATIONS, "playwright")
    _compile(session)
    session.run("pytest", *IN_PARALLEL, "-m", "frameworks", *session.posargs)


@nox.session
def cluster(session: nox.Session) -> None:
    """Several nodes, with real servers. A test skips, and says why, if its server is missing."""
    session.install("-e", ".[test,report]", "psycopg2-binary", "boto3", "moto[server]")
    session.install("grpcio", "protobuf", "scipy", "psycopg[binary]")
    _compile(session)
    session.run("pytest", "-n", "2", "--dist", "worksteal", "-m", "cluster", *session.posargs)


@nox.session(python=OLDEST_PYTHON)
def oldest(session: nox.Session) -> None:
    """The core tests on the oldest Python and Optuna that gpusched supports."""
    session.install("-e", ".[test]", "optuna==4.0.0")
    _run_core_tests(session)


@nox.session(python=NEWEST_PYTHON)
def newest(session: nox.Session) -> None:
    """The core tests on the newest Python, whose multiprocessing and annotations differ."""
    session.install("-e", ".[test]")
    _run_core_tests(session)


def _run_core_tests(session: nox.Session) -> None:
    _compile(session)
    files = [str(next(ROOT.glob(f"tests/*/test_{name}.py"))) for name in CORE_TESTS]
    session.run("pytest", *IN_PARALLEL, "-m", f"not slow and {PLAIN}", *(session.posargs or files))


@nox.session
def package(session: nox.Session) -> None:
    """Install from the wheel and from a git URL, and run a study with each, elsewhere."""
    session.install("build", "hydra-core")
    with tempfile.TemporaryDirectory() as outside:
        session.run("python", "-m", "build", "--wheel", "--outdir", outside, silent=True)
        shutil.copy(ROOT / "examples" / "quadratic.py", outside)
        shutil.copytree(ROOT / "examples" / "hydra", outside, dirs_exist_ok=True)
        typed = "import gpusched, os; assert 'py.typed' in os.listdir(gpusched.__path__[0])"
        for source in [*Path(outside).glob("*.whl"), f"git+{ROOT.as_uri()}"]:
            session.run("pip", "uninstall", "--yes", "optuna-gpusched", silent=True)
            session.install(str(source))
            with session.chdir(outside):
                session.run("python", "-c", typed)
                session.run("gpusched", "run", "quadratic.py", "--trials", "4", "--cpu-slots", "2")
                launcher = "hydra/launcher=gpusched", "hydra.launcher.cpu_slots=2"
                session.run("python", "train.py", "-m", *launcher, "lr=0.1,0.01")


@nox.session
def offline(session: nox.Session) -> None:
    """The recipe of docs/offline.md. Name a Python 3.12 to install beside its packages."""
    session.install("-e", ".[test]")
    with tempfile.TemporaryDirectory() as node:
        python = os.path.abspath(session.posargs[0]) if session.posargs else f"{node}/bin/python3"
        if not session.posargs:
            if subprocess.run("python3.12 -V", shell=True, capture_output=True).returncode:
                session.skip("needs python3.12")  # pyenv has a command for it even when it is off
            session.run("python3.12", "-m", "venv", node, external=True)
            older = "numpy==1.26.4", "typing-extensions==4.5.0"  # one that will do, one too old
            session.run(python, "-m", "pip", "install", *older, external=True, silent=True)
        session.run("pytest", "-s", "tests/test_offline.py", env={"NODE_PYTHON": python})


@nox.session
def chaos(session: nox.Session) -> None:
    """The long forms: random faults and kills of the scheduler, and the records' agreement."""
    session.install("-e", ".[test]")
    session.run(
        "pytest",
        "-s",
        "tests/engine/test_chaos.py",
        "tests/study/test_agreement.py",
        env={"CHAOS": "1000 50"},
    )


@nox.session(venv_params=["--system-site-packages"])
def gpu(session: nox.Session) -> None:
    """The tests that need a real GPU, with the machine's own frameworks if it has them."""
    session.install("-e", ".[test]")
    if shutil.which("nvidia-smi"):
        session.install("torch")
    session.run("pytest", "-s", "-m", "gpu", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Every benchmark, or one: nox -s bench -- speed ray-reuse optuna-distributed"""
    session.install(".[report,tensorboard]", *FRAMEWORKS[:1])
    name, *arguments = session.posargs or [None]
    if name in (None, "nodes"):
        session.install("psycopg2-binary", "grpcio", "protobuf")
    if any(word.startswith("ray") for word in arguments):
        session.install("ray[tune]")
    if "optuna-distributed" in arguments:
        session.install("optuna-distributed")
    for script in [name] if name else BENCHMARKS:
        session.run("python", f"benchmarks/{script}.py", *arguments)


def _compile(session: nox.Session) -> None:
    """Tests start hundreds of interpreters, which may be forbidden to write bytecode."""
    if os.environ.get("PYTHONDONTWRITEBYTECODE"):
        session.run("python", "-m", "compileall", "-q", "gpusched")
