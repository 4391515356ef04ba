"""The HTML report, in a real browser."""

import re
import shlex
import time

import pytest

from gpusched._record.folder import RunFolder
from gpusched._views.notebook.display import snapshot

pytest.importorskip("plotly")

HOSTILE = "</script><script>window.owned=1</script><a href='x'>link</a><img src=x>"
STUDY = f"""
def objective(trial):
    x = trial.suggest_categorical("x", [9, 10, 100, 2, 30, 7])
    trial.suggest_categorical({HOSTILE!r}, [{HOSTILE!r}, "plain"])
    trial.set_user_attr({HOSTILE!r}, {HOSTILE!r})
    print({HOSTILE!r})
    for step in range(3):
        gpusched.log(step, **{{{HOSTILE!r}: x / (step + 1), "odd": float("nan")}})
    if x in (7, 30):
        raise ValueError(f"{{x}} " + {HOSTILE!r})
    return x, (x - 9) ** 2

study = optuna.create_study(directions=["minimize", "minimize"])
study.set_metric_names(["size", {HOSTILE!r}])
for x in (9, 10, 100, 2, 30, 7):
    study.enqueue_trial({{"x": x, {HOSTILE!r}: "plain" if x == 10 else {HOSTILE!r}}})
study.optimize(objective, n_trials=6)
"""
SEARCH = """
import math

def objective(trial):
    lr = trial.suggest_categorical("lr", [0.001, 0.01, 0.1])
    depth = trial.suggest_int("depth", 10, 14)
    print(f"start of {trial.number}\\n10%\\r100% of {trial.number}")
    trial.report(depth - lr, 0)
    if trial.number == 3:
        raise optuna.TrialPruned
    if trial.number == 4:
        raise ValueError("bad 4")
    if trial.number == 5:
        raise ValueError("bad 5")
    if trial.number == 6 and gpusched.current().attempt == 0:
        raise KeyError("only at first")
    trial.report(depth - 2 * lr, 1)
    return (depth - 12) ** 2 / 100 - math.log10(lr)

study = optuna.create_study()
for lr in (0.001, 0.01, 0.1):
    for depth in range(10, 15):
        study.enqueue_trial({"lr": lr, "depth": depth})
study.optimize(objective, n_trials=15)
"""


class Report:
    """An open report, and all that went wrong in it or was fetched by it."""

    def __init__(self, page, folder):
        self.page, self.problems, self.requests = page, [], []
        page.on("pageerror", lambda error: self.problems.append(error))
        page.on("console", lambda m: m.type == "error" and self.problems.append(m.text))
        page.on("request", lambda request: self.requests.append(request.url))
        self.address = (folder / "report.html").as_uri()
        page.goto(self.address)
        page.wait_for_selector("body[data-drawn=light]")

    def plot(self, title):
        headed = self.page.locator("#figures :is(h2, h3)").filter(has_text=title)
        return headed.first.locator("..")

    def click(self, mark):
        """Returns the title of the trial that opens. plotly takes clicks on a layer above."""
        mark.hover(force=True)
        self.page.wait_for_selector(".hovertext", state="attached")
        mark.click(force=True)
        title = self.page.locator("dialog[open] h2").text_content()
        self.close()
        return title

    def open(self, number):
        self.page.locator(f"#trials a[href='#trial-{number}']").click()
        self.page.wait_for_selector("dialog[open]")
        return self.page.locator("dialog")

    def close(self):
        self.page.keyboard.press("Escape")
        self.page.wait_for_url(self.address)

    def filtered(self, text):
        self.page.fill("#filter", text)
        return list(map(int, self.page.locator("#trials td:first-child").all_text_contents()))


@pytest.mark.slow
def test_the_report_explains_a_search_and_opens_any_trial_from_anywhere(lab, page):
    lab.machine(2)
    lab.run(SEARCH, "--retries", 1)
    lab.cli("report")
    report = Report(page, lab.folder)

    assert report.plot("mattered").locator(".ytick").count() == 2
    (edge,) = page.locator("body > .edge").all_text_contents()
    assert "best lr, 0.1, lies at the upper edge" in edge
    assert report.plot(re.compile("^lr$")).locator(".edge").all_text_contents() == [edge]
    against_depth = report.plot(re.compile("^depth$"))
    assert against_depth.locator(".scatterlayer .point").count() == 13  # one was pruned

    for place in against_depth, report.plot("history"):
        best = place.locator(".scatterlayer .point[style*='rgb(213, 94, 0)']")
        assert report.click(best) == "Trial 12: complete, best"
    assert (
        report.click(place.locator(".scatterlayer .point[style*='rgb(86, 180, 233)']"))
        == "Trial 3: pruned"
    )
    pruned_bar = report.plot("Timeline").locator(".bars .points").nth(1).locator(".point")
    assert report.click(pruned_bar) == "Trial 3: pruned"
    pruned_mark = report.plot("Learning curves").locator(".point[style*='rgb(86, 180, 233)']")
    assert pruned_mark.count() == 1  # though its curve is one point

    for number in (4, 5):
        dialog = report.open(number)
        assert f'raise ValueError("bad {number}")' in dialog.locator(".traceback").text_content()
        assert dialog.locator(".output").text_content().endswith(f"{number}\n100% of {number}")
        report.close()
    assert page.locator("#failures details").count() == 2
    dialog = report.open(6)
    dialog.locator(".point").nth(1).wait_for(state="attached")
    assert dialog.locator(".js-plotly-plot").evaluate("plot => plot.data[0].y") == [10.99, 10.98]
    params, attempts = (table.inner_text() for table in dialog.locator("table").all())
    assert params.split() == ["lr", "0.01", "depth", "11"]
    assert re.search(r"0\tGPU \d.*KeyError.*\n1\tGPU \d.*complete", attempts)
    assert "Traceback of attempt 0" in dialog.inner_text()
    report.close()

    assert report.filtered("12") == [2, 7, 12]  # a number or a depth, and no date or digits
    assert report.filtered("number=12") == report.filtered("best") == [12]
    assert report.filtered("lr < 0.05 depth>=14") == [4, 9]
    assert report.filtered("bad 5") == [5]
    assert report.filtered(time.strftime("%Y-")) == []
    assert report.filtered("failed") == report.filtered("[exception]") == [4, 5]
    assert report.filtered("#13") == report.filtered("Trial 13:") == [13]
    assert report.filtered("lr!=0.001, depth 10 and complete") == [10]
    on_gpus = [report.filtered(f"GPU {index}") for index in range(2)]
    assert all(on_gpus) and sorted(on_gpus[0] + on_gpus[1]) == list(range(15))
    for typed, remark in [
        ("CPU 1", 'No trial matches "cpu 1"'),
        ("rate<1", 'no column is named "rate"'),
        ("lr>big", "needs a number"),
        ("0<lr<1", "Not understood"),
        ("failed pruned", "No trial meets all"),
    ]:
        assert report.filtered(typed) == [] and remark in page.text_content("#range")
    assert (report.problems, report.requests) == ([], [report.address])


@pytest.mark.slow
def test_a_trials_dialog_fits_a_narrow_window_and_leaves_no_step_back(lab, page):
    source = """
    def objective(trial):
        trial.suggest_categorical("act", ["relu"])
        meet(trial, 2)
        raise ValueError("a message of several words " * 4)
    """
    lab.run(source, "--cpu-slots", 2, "--trials", 2, status=1)
    lab.cli("report")
    page.set_viewport_size({"width": 600, "height": 800})
    report = Report(page, lab.folder)
    assert sorted(report.filtered("CPU 0") + report.filtered("cpu 1")) == [0, 1]
    assert report.filtered("act!=relu") == [] and report.filtered("act != 'gelu'") == [0, 1]

    dialog = report.open(0)
    end, frame = dialog.locator("td").last.bounding_box(), dialog.bounding_box()
    assert end["width"] > 120 and end["x"] + end["width"] <= frame["x"] + frame["width"]
    line = dialog.locator("p").first.bounding_box()
    page.mouse.move(line["x"] + 200, line["y"] + 10)
    page.mouse.down()
    page.mouse.move(2, line["y"] + 10, steps=20)
    page.mouse.up()
    assert dialog.is_visible() and page.evaluate("String(getSelection())")
    page.mouse.click(2, 2)
    page.wait_for_url(report.address)

    report.open(1)
    page.go_back()
    dialog.wait_for(state="hidden")
    report.open(1)
    report.close()
    page.go_back()
    assert page.url == "about:blank"


@pytest.mark.slow
def test_the_report_draws_sorts_and_keeps_text_as_text(lab, page):
    lab.machine(2)
    lab.run(STUDY)
    lab.cli("report")
    report = Report(page, lab.folder)
    plot = report.plot

    assert plot("Timeline").locator(".ytick").all_text_contents() == ["GPU 0", "GPU 1"]
    assert plot("Timeline").locator(".bars .point").count() == 6
    for title in ("GPU memory", "GPU utilisation", "history, size", "Learning curves"):
        assert plot(title).locator(".scatterlayer .trace").count() >= 2
    front = plot("Pareto front").locator(".js-plotly-plot").evaluate("plot => plot.data[1]")
    assert sorted(front["x"]) == [2, 9] and front["name"] == "front"
    assert plot("Pareto front").locator(".xtitle").text_content() == "size, to minimize"
    listed = [int(n) for n in page.locator("#front td:first-child").all_text_contents()]
    assert sorted(listed) == front["customdata"] == report.filtered("front")
    plot("Pareto front").locator(".scatterlayer .point").last.hover(force=True)
    assert HOSTILE[:30] in page.locator(".hovertext").text_content()

    (group,) = page.locator("#failures details").all_text_contents()
    assert "2 trials" in group and "Traceback" in group and HOSTILE in group
    page.fill("#filter", "")
    column = page.locator("#trials th").all_text_contents().index("params_x") + 1
    cells = page.locator(f"#trials td:nth-child({column})")
    for expected in ("2 7 9 10 30 100", "100 30 10 9 7 2"):
        page.get_by_role("button", name="params_x").click()
        assert cells.all_text_contents() == expected.split()
    page.fill("#filter", "exception")
    assert cells.all_text_contents() == ["30", "7"]
    assert HOSTILE in page.locator("#trials td").all_text_contents()
    dialog = report.open(report.filtered("x=7")[0])
    assert dialog.locator(".output").text_content() == HOSTILE
    assert HOSTILE in dialog.locator(".traceback").text_content()

    background = plot("Timeline").locator(".main-svg").first
    assert background.evaluate("svg => svg.style.background") == "rgb(255, 255, 255)"
    page.emulate_media(color_scheme="dark")
    page.wait_for_selector("body[data-drawn=dark]")
    assert background.evaluate("svg => svg.style.background") == "rgb(21, 23, 26)"
    assert (
        page.evaluate("window.owned") is None and page.locator("img, a:text('link')").count() == 0
    )
    assert (report.problems, report.requests) == ([], [report.address])


@pytest.mark.slow
def test_a_notebooks_traceback_stays_unfolded_when_the_next_frame_comes(lab, page):
    lab.run("objective = lambda trial: 1 / 0", "--cpu-slots", 1, "--trials", 1, status=1)
    frame = snapshot(RunFolder(lab.folder))[-1]["text/html"]
    page.set_content(frame)
    for is_unfolded in (True, False):
        page.click("summary")
        page.evaluate("frame => { document.body.innerHTML = frame }", frame)
        assert page.get_by_text("most recent call last").is_visible() == is_unfolded


@pytest.mark.parametrize("storage", [(), ("--storage", "sqlite:///a b.db"), ("--storage", "j.log")])
@pytest.mark.slow
def test_the_dashboard_command_names_a_storage_that_holds_the_run(lab, storage):
    dashboard = pytest.importorskip("optuna_dashboard._storage_url")
    lab.run("objective = lambda trial: 1", "--cpu-slots", 1, "--trials", 2, *storage)
    program, place = shlex.split(lab.cli("report").out.partition("analysis: ")[2])
    assert program == "optuna-dashboard"
    assert len(lab.study(dashboard.get_storage(place)).trials) == 2


def test_a_run_without_trials_has_a_report_and_no_other_file_is_overwritten(lab):
    lab.run("objective = lambda trial: 1", "--cpu-slots", 1, "--trials", 0)
    lab.cli("report", "-o", "out.html")
    assert "no trials" in (lab.path / "out.html").read_text()
    assert "is no HTML file" in lab.cli("report", "-o", "study.py", status=2).err
    assert "objective" in (lab.path / "study.py").read_text()
    assert "cannot be written" in lab.cli("report", "-o", "none/out.html", status=2).err
