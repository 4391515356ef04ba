"""gpusched in a real Jupyter kernel."""

import base64
import html
import json
import re

import pytest
from kernel import Kernel, is_display, latest
from lab import PRELUDE, ROOT, needs, wait_for

pytestmark = [
    pytest.mark.frameworks,
    needs("ipykernel"),
]

HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script>"
SETUP = f"""{PRELUDE}
def objective(trial):
    trial.suggest_categorical("text", [{HOSTILE!r}])
    trial.report(0.25, 7)
    if trial.number == 1:
        raise ValueError({HOSTILE!r})
    if trial.number > 1:
        until("go")
    return trial.number

study = optuna.create_study(study_name="cells")
"""
SHOW = """([id, html]) => {
    const place = document.getElementById(id)
        ?? document.body.appendChild(document.createElement("div"));
    Object.assign(place, { id, innerHTML: html });
}"""


def images(markup):
    return [base64.b64decode(data).decode() for data in re.findall('base64,([^"]*)', markup)]


def new_displays(outputs):
    return [c["transient"]["display_id"] for kind, c in outputs if kind == "display_data"]


@pytest.fixture
def kernel(lab):
    lab.machine(2)
    kernel = Kernel(lab)
    yield kernel
    kernel.close()


def test_a_live_display_then_an_interrupt_a_background_run_and_a_restart(lab, kernel):
    kernel.run(SETUP)
    cell = kernel.client.execute("gpusched.optimize(study, objective, n_trials=6)")
    kernel.until_shown("1 complete, 0 pruned, 1 failed, 2 running")
    shown = kernel.until_shown("Failed #1")
    assert all(text in shown for text in ("GPU 0", "GPU 1", "/16 GiB", 'alt="Best value: 0"'))
    assert html.escape(HOSTILE) in shown and "<script" not in shown and "<img src=x" not in shown
    line = SETUP[: SETUP.index("raise")].count("\n") + 1
    assert f"Cell In[1], line {line}: raise ValueError(" in shown.partition("<details")[0]
    assert "Traceback (most recent call last)" in shown.partition("<details")[2]
    assert "Not updated since" in "".join(images(shown))
    kernel.until_shown("step 7: 0.25")
    kernel.manager.interrupt_kernel()
    outputs = kernel.outputs(cell)
    kinds = [kind for kind, _ in outputs]
    assert kinds.count("display_data") == len(latest(outputs)) == 3 and "stream" not in kinds
    assert "resume=True" in kernel.shown() and "Not updated" not in "".join(images(kernel.shown()))
    assert not re.search("forkserver|IOPub", str([c.get("data") for _, c in outputs]))
    assert [c["ename"] for kind, c in outputs if kind == "error"] == ["KeyboardInterrupt"]
    assert kernel.value("[t.state.name[0] for t in study.trials]") == "['C', 'F', 'F', 'F']"
    assert len(lab.processes()) == 1

    started = kernel.run("run = gpusched.start(study, objective, n_trials=3)")
    assert len(new_displays(started)) == 3
    assert kernel.value("run.done") == "False"
    kernel.until_shown("#5 ")
    before = lab.processes()
    kernel.restart()
    wait_for(lambda: not set(before) & set(lab.processes()))

    (lab.path / "go").touch()
    kernel.run(SETUP)
    kernel.run("gpusched.optimize(study, objective, resume=True)")
    assert kernel.value("sum(t.state.name == 'COMPLETE' for t in study.trials)") == "6"  # all but 1


def test_background_runs_stay_in_sight_and_in_their_own_cell(lab, kernel):
    kernel.run(f"""{PRELUDE}
def objective(trial):
    until("go")
    print("said by", trial.number)
    return 1.0

runs = []
""")
    source = "runs.append(gpusched.start(optuna.create_study(), objective, n_trials=9, {}))"
    first_cell = kernel.execute(source.format("cpu_slots=1, show_output=True"), "a")
    first = new_displays(kernel.outputs(first_cell))
    again = kernel.run(source.format("gpus=1"), "a")  # edited, and run again
    assert new_displays(again)[:3] == first != new_displays(again)[3:]
    assert "earlier run is still going on" in str(again)
    assert new_displays(kernel.run("runs[0]")) == first  # as after a reload

    kernel.run("for run in runs: run.finish()")
    (lab.path / "go").touch()
    said = kernel.until(lambda message: "said by 0" in message["content"].get("text", ""))
    assert said["parent_header"]["msg_id"] == first_cell
    assert "Interrupted" not in kernel.until_shown("Finished early")
    kernel.run("for run in runs: run.wait()")

    kernel.run("study = optuna.create_study()")
    loop = "for _ in range(3): gpusched.optimize(study, objective, n_trials=1)"
    progress, _, messages = latest(kernel.run(loop, "b")).values()
    assert ": 3 complete." in progress and messages.count("callbacks=") == 1


def test_a_cell_that_is_refused_the_second_time_shows_its_run_and_how_to_stop_it(kernel):
    kernel.run(SETUP)
    source = "gpusched.start(study, objective, n_trials=9);"
    first = new_displays(kernel.run(source, "a"))
    again = kernel.outputs(kernel.execute(source, "a"))
    assert new_displays(again) == first
    assert [c["ename"] for kind, c in again if kind == "error"] == ["SetupError"]
    (said,) = (content["text"] for kind, content in again if kind == "stream")
    kernel.run(said.partition("run in a cell: ")[2])
    if "Interrupted after" not in kernel.shown():
        kernel.until_shown("Interrupted after")


def test_a_call_shows_its_own_failures_in_the_notebooks_terms(kernel):
    kernel.run(f"""{PRELUDE}
def objective(trial):
    if trial.number < 9:
        {{}}["key_" + "abcdefghi"[trial.number]]
    if trial.number == 9:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    return 1.0

study = optuna.create_study()
""")
    failed = kernel.outputs(kernel.execute("gpusched.optimize(study, objective, 10)", "a"))
    shown = "".join(latest(failed).values())
    (error,) = ("\n".join(content["traceback"]) for kind, content in failed if kind == "error")
    assert shown.count("Failed #") == 2 and "and 6 more" in shown and "RuntimeError" in shown
    assert "start_method=" in shown and "max_failures=" in error and "Cell In[1], line" in error
    assert not re.search(r"--[a-z]|ipykernel_", shown + error.rpartition("RunFailed")[2])
    assert "ipykernel_" not in error

    clean = "".join(latest(kernel.run("gpusched.optimize(study, objective, 2)", "b")).values())
    assert ": 2 complete, after 10 trials" in clean and not re.search("Error|[fF]ailed", clean)


def test_a_selection_and_an_open_traceback_outlast_the_redraws(kernel, page):
    def front_end(message):
        """Replaces a display's HTML at each update, as JupyterLab does."""
        if is_display(message):
            (display,) = latest([(message["msg_type"], message["content"])]).items()
            page.evaluate(SHOW, display)

    def frames(count):
        for _ in range(count):
            kernel.until(lambda message: front_end(message) or "as of" in str(message["content"]))

    kernel.run(SETUP)
    kernel.client.execute("gpusched.optimize(study, objective, n_trials=6)")
    while "1 complete, 0 pruned, 1 failed, 2 running" not in page.inner_text("body"):
        frames(1)
    frames(1)
    page.click("summary")
    page.get_by_text("Failed #1").click(click_count=3)
    frames(2)
    assert f"ValueError: {HOSTILE}" in page.evaluate("String(getSelection())")
    assert page.get_by_text("most recent call last").is_visible()


def test_the_example_notebook_runs_and_resumes_after_a_restart(kernel):
    pytest.importorskip("sklearn")
    notebook = json.loads((ROOT / "examples" / "notebook.ipynb").read_text())
    cells = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
    for cell in cells[:-1]:
        kernel.run(cell)
    assert kernel.value("study.best_value > 0.5") == "True"
    assert kernel.value(cells[-1]) == "24"
    best = kernel.value("study.best_params")
    kernel.restart()
    kernel.run(cells[0])
    assert kernel.value(cells[-1]) == "24"
    assert kernel.value("study.best_params") == best
