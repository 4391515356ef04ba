"""Makes terminal.png, timeline.png and parameters.png from a real run on four stand-in GPUs.

    python docs/make_pictures.py [FOLDER]

Needs gcc, tmux, Chromium, and the packages playwright, plotly and scikit-learn.
"""

import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright
from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "tests" / "support"), str(ROOT / "tests" / "support" / "fake_nvml")]

import fake_gpu  # noqa: E402
from browser import CHROMIUM_FLAGS  # noqa: E402

COLUMNS, ROWS = 112, 40
WIDTH = 1120
SECTIONS = {"timeline": ["Timeline"], "parameters": ["mattered", "against each parameter"]}
STUDY = """
import time
import fake_gpu, optuna
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

x, y = load_digits(return_X_y=True)

def objective(trial):
    width = trial.suggest_int("width", 16, 256, log=True)
    lr = trial.suggest_float("lr", 1e-5, 1e-2, log=True)
    alpha = trial.suggest_float("alpha", 1e-6, 1e-2, log=True)
    fake_gpu.allocate(2000 + width * 60)  # the widest do not fit
    model = MLPClassifier((width,), learning_rate_init=lr, alpha=alpha, random_state=0)
    for epoch in range(20):
        model.partial_fit(x[:1200] / 16, y[:1200], classes=range(10))
        accuracy = model.score(x[1200:] / 16, y[1200:])
        time.sleep(0.1 + width / 700)  # in place of a larger model's time
        trial.report(accuracy, epoch)
        if epoch >= 4 and epoch % 4 == 0 and trial.should_prune():
            raise optuna.TrialPruned
    return accuracy
"""
COMMAND = "run digits.py --gpus 4 --trials 120 --direction maximize --seed 3 --dir digits"


def run_study(scratch: Path, env: dict[str, str]) -> str:
    """Returns the terminal as it was early in the run, before any line has scrolled away."""
    tmux = ["tmux", "-u", "-S", str(scratch / "tmux")]
    command = f"echo '$ gpusched {COMMAND}'; {shlex.quote(sys.executable)} -m gpusched {COMMAND}"
    size = ["-x", str(COLUMNS), "-y", str(ROWS)]
    subprocess.run([*tmux, "new-session", "-d", *size, command], cwd=scratch, env=env, check=True)
    picture = ""
    while True:
        pane = subprocess.run([*tmux, "capture-pane", "-e", "-p"], capture_output=True, text=True)
        if pane.returncode:
            break
        if (
            not picture
            and pane.stdout.startswith("$ ")
            and re.search(r"1\d/120 trials", pane.stdout)
        ):
            picture = pane.stdout if pane.stdout.count("  step ") == 4 else ""
        time.sleep(0.1)
    if not picture:
        sys.exit("The run never had four trials reporting while its first line was in sight.")
    return picture


def as_html(screen: str) -> str:
    console = Console(record=True, width=COLUMNS, file=io.StringIO())
    console.print(Text.from_ansi(screen.rstrip()), no_wrap=True)
    page = (
        '<meta charset="utf-8"><pre style="display:inline-block;margin:0;padding:14px;'
        'font:14px/1.35 monospace;color:{foreground};background:{background}">{code}</pre>'
    )
    return console.export_html(theme=MONOKAI, inline_styles=True, code_format=page)


def main(pictures: Path) -> None:
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        scratch = Path(name)
        (scratch / "digits.py").write_text(STUDY)
        env = os.environ | fake_gpu.build(scratch / "driver")
        fake_gpu.write_state(env["FAKE_NVML_STATE"], [fake_gpu.Gpu(name="Stand-in")] * 4)
        screen = run_study(scratch, env)
        subprocess.run([sys.executable, "-m", "gpusched", "report", scratch / "digits"], check=True)
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS
        )
        page = browser.new_page(viewport={"width": WIDTH, "height": 800}, device_scale_factor=1.5)
        page.set_default_timeout(180_000)
        page.set_content(as_html(screen))
        page.locator("pre").screenshot(path=pictures / "terminal.png")
        page.goto((scratch / "digits" / "report.html").as_uri())
        page.wait_for_selector("body[data-drawn]")
        for name, titles in SECTIONS.items():
            first, last = (
                page.locator(
                    "#figures section", has=page.locator("h2", has_text=title)
                ).bounding_box()
                for title in (titles[0], titles[-1])
            )
            top, bottom = first["y"] - 12, last["y"] + last["height"] + 12
            clip = {"x": 0, "y": top, "width": WIDTH, "height": bottom - top}
            page.screenshot(path=pictures / f"{name}.png", clip=clip, full_page=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else ROOT / "docs")
