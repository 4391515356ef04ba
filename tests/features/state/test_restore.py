"""Variables come back when the script runs again."""

import json
import signal

TWO_SEARCHES = """
best, best_model, first, second, told, saved = 9, None, [], [], [], None

def objective(trial):
    global best, best_model, saved
    loss = [3, 1, 2, 5, 4, 6][trial.number] if trial.number < 6 else 7
    (first if trial.number < 2 else second).append(loss)
    if loss < best:
        best, best_model, saved = loss, {"number": trial.number}, Path("best.pt").resolve()
    if trial.number == 4:
        Path("waiting").touch()
        until("go")
    return loss

study = optuna.create_study()
for trials in (2, 3):
    study.optimize(objective, trials, callbacks=[lambda study, trial: told.append(trial.value)])
print(json.dumps([best, best_model, first, second, told, saved == Path("best.pt").resolve()]))
"""


def test_resume_brings_variables_back_after_a_kill_and_in_a_moved_project(lab):
    lab.write(TWO_SEARCHES)
    run = lab.start("run", "study.py", "--cpu-slots", 1)
    lab.wait_for_file("waiting")
    run.process.kill()
    run.finish(-signal.SIGKILL)
    (lab.path / "go").touch()
    lab.path = lab.path.rename(lab.path.with_name(f"{lab.path.name}-moved"))
    # Trial 5 takes the place of the one that was killed.
    expected = [1, {"number": 1}, [3, 1], [2, 5, 6], [3, 1, 2, 5, 6], True]
    assert json.loads(lab.cli("resume").out) == expected
    more = json.loads(lab.cli("resume", "--trials", "+1").out)
    assert more[:4] == [1, {"number": 1}, [3, 1], [2, 5, 6, 7]]


def test_a_replay_has_what_earlier_searches_left(lab):
    source = """
    rates = []

    def first(trial):
        rates.append(7)
        return 0

    def second(trial):
        print("rates", rates)
        return 0

    study = optuna.create_study()
    study.optimize(first, 1)
    study.optimize(second, 1)
    """
    lab.run(source, "--cpu-slots", 1)
    assert "rates [7]" in lab.cli("replay", 1).out


def test_a_notebook_gets_its_variables_back_once(lab):
    source = """
    losses = []

    def objective(trial):
        losses.append(trial.number)
        return 0

    study = optuna.create_study(study_name="mine")
    for trials in map(int, sys.argv[1:]):
        gpusched.optimize(study, objective, total_trials=trials, cpu_slots=1, run_dir="run", resume=True)
    print(losses)
    """
    assert lab.python(source, 2).out.strip() == "[0, 1]"
    assert lab.python(source, 3, 3, 4).out.strip() == "[0, 1, 2, 3]"
