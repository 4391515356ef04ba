"""The live view, in tmux and redirected."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from lab import wait_for

HOSTILE = "[bold red]x[/] \x1b[2J\x1b]0;owned\x07"
STUDY = f"""
def objective(trial):
    trial.suggest_categorical("text", [{HOSTILE!r} + "\\nTrial 99 finished"])
    print("hello", {HOSTILE!r}, "\\n10%\\r100%", end="")
    trial.report(0.125, 42)
    if trial.number == 1:
        raise ValueError({HOSTILE!r})
    if trial.number > 1:
        until("go")
    return trial.number + 0.5
"""
GPUSCHED = f"{shlex.quote(sys.executable)} -m gpusched"


class Terminal:
    def __init__(self, lab, socket):
        self._lab, self._tmux = lab, ["tmux", "-u", "-f", os.devnull, "-S", socket]

    def tmux(self, *words):
        env = {k: v for k, v in self._lab.env.items() if k != "NO_COLOR"} | {"LANG": "C.UTF-8"}
        command = [*self._tmux, *map(str, words)]
        return subprocess.run(command, cwd=self._lab.path, env=env, capture_output=True, text=True)

    def open(self, command, columns, rows):
        then = f"{command}; echo status=$?; cat"
        assert self.tmux("new-session", "-d", "-x", columns, "-y", rows, then).returncode == 0

    def screen(self, *options):
        return self.tmux("capture-pane", "-p", *options).stdout

    def showing(self, *patterns):
        def matching():
            screen = self.screen()
            return all(re.search(pattern, screen, re.MULTILINE) for pattern in patterns) and screen

        return wait_for(matching)


@pytest.fixture
def terminal(lab, tmp_path_factory):
    if not shutil.which("tmux"):
        pytest.skip("needs tmux")
    terminal = Terminal(lab, str(tmp_path_factory.mktemp("t") / "s"))
    yield terminal
    terminal.tmux("kill-server")


def test_sixteen_gpus_fit_80_by_24_and_a_resize_leaves_no_trace(lab, terminal):
    lab.machine(16)
    lab.write(STUDY)
    terminal.open(f"{GPUSCHED} run study.py --trials 17", 80, 24)
    screen = terminal.showing(r"(?s)(step 42 +0\.125 .*){15}", "^Failed #1", "^Best +#0 0.5")
    assert re.findall(r"^GPU (\d+) +[\d.]+/16 GiB +\d+%", screen, re.M) == list(map(str, range(16)))
    assert re.search(r"2/17 trials .* elapsed, about .* left", screen)
    assert screen.count("idle: every trial of the budget has started") == 1
    assert r"ValueError: [bold red]x[/] \x1b[2J" in screen
    assert "owned" not in terminal.tmux("display", "-p", "#T").stdout
    assert "\x1b[3" in terminal.screen("-e")
    terminal.tmux("resize-window", "-x", 132, "-y", 40)
    terminal.showing("━+─{30,} 2/17")
    (lab.path / "go").touch()
    terminal.showing("status=0")
    everything = terminal.screen("-J", "-S", "-")
    assert len(re.findall(r"^Trial \d+ (finished|failed)", everything, re.M)) == 17
    assert "elapsed" not in everything and "step 42" not in everything
    assert re.search(r"The GPUs were in use \d+% of the time", everything)


def test_a_panel_that_fills_the_screen_stays_out_of_the_history(lab, terminal):
    lab.write(STUDY)
    terminal.open(f"{GPUSCHED} run study.py --cpu-slots 8 --trials 10", 80, 10)
    terminal.showing("and 5 more, of which 5 busy")
    (lab.path / "go").touch()
    terminal.showing("status=0")
    assert "elapsed" not in terminal.screen("-S", "-")


def test_the_scripts_own_output_passes_the_panel_unharmed(lab, terminal):
    lab.write(
        """
import logging
logging.basicConfig(format="%(message)s")

def objective(trial):
    until(f"go-{trial.number}")
    return 0

def callback(study, trial):
    print(f"printed {trial.number}")
    logging.warning(f"logged {trial.number}\\na\\nb")

gpusched.optimize(
    optuna.create_study(), objective, 3, cpu_slots=1, callbacks=[callback], show_progress_bar=True
)
assert "write" not in vars(sys.stderr)
"""
    )
    terminal.open(f"NO_COLOR=1 {shlex.quote(sys.executable)} study.py > out.txt", 100, 40)
    for number in range(3):
        terminal.showing(f"^CPU 0 +#{number}")
        assert "\x1b[" not in terminal.screen("-e").partition("Run folder")[2]
        (lab.path / f"go-{number}").touch()
    screen = terminal.showing("status=0")
    assert len(re.findall(r"logged \d\na\nb\n", screen)) == 3
    assert len(re.findall(r"^Trial \d finished", screen, re.M)) == 3
    assert "elapsed" not in screen
    assert (lab.path / "out.txt").read_text() == "printed 0\nprinted 1\nprinted 2\n"


def test_watch_shows_the_panel_and_tells_when_the_run_dies(lab, terminal):
    lab.machine(3)
    lab.write(STUDY)
    job = lab.start("run", "study.py", "--trials", 4)
    job.wait_to_say("Trial 1 failed")
    lab.wait_for_file("gpusched-runs/*/trials/3")
    terminal.open(f"{GPUSCHED} status --watch", 80, 24)
    piped = lab.start("status", "--watch")
    wait_for(lambda: "The run is running" in piped.out)
    lab.cli("control", "pause")
    terminal.showing("#3 +step 42", "^Paused: 1 complete", "idle: the run is paused")
    job.process.kill()
    assert "elapsed" not in terminal.showing("The run was killed", "To resume", "status=0")
    assert "The run was killed" in piped.finish().out
    assert "Trial 3 was running" in lab.cli("status", "--watch").out


def test_redirected_it_is_one_plain_line_a_trial(lab):
    (lab.path / "go").touch()
    job = lab.run(STUDY, "--cpu-slots", 2, "--trials", 4, env={"TERM": "xterm"})
    assert sorted(re.findall(r"^Trial (\d+)", job.err, re.M)) == list("0123")
    assert "\x1b" not in job.err and "hello" not in job.err + job.out
    assert "gpusched report gpusched-runs/" in job.err and "gpusched logs 1 " in job.err


def test_quiet_keeps_failures_and_the_summary_and_output_gets_a_prefix(lab):
    (lab.path / "go").touch()
    err = lab.run(STUDY, "--cpu-slots", 2, "--trials", 3, "--quiet", "--show-output").err
    assert re.findall(r"^Trial (\d+)", err, re.M) == ["1"]
    assert "Run folder" not in err and "Best: trial 0" in err and "\x1b" not in err
    for number in range(3):
        assert f"[trial {number}] hello [bold red]x[/] " in err
        assert f"[trial {number}] 100%" in err
    assert "10%" not in err


def test_a_broken_view_harms_neither_the_run_nor_the_other_views(lab):
    job = lab.python(
        """
from gpusched._views.live import TrialOutput
TrialOutput.take = TrialOutput.refresh = lambda *args: 1 / 0

def objective(trial):  # the views lag behind, and might fail only after the run's end
    while "a view" not in (gpusched.current().dir / "../../events.jsonl").read_text():
        time.sleep(0.01)
    return 1

gpusched.optimize(optuna.create_study(), objective, 3, cpu_slots=1, show_output=True)
"""
    )
    assert job.err.count("Warning: a view") == job.err.count("a view") == 1
    assert "3 complete" in job.err
