"""Among equal values the best trial is the lowest number, though trials finish out of order."""

import json

import pytest

# Trial 1 finishes first, then 0. Trial 2 looks at the study only after that.
TIED = """
    import pickle
    def objective(trial):
        trial.suggest_int("number", trial.number, trial.number)
        if trial.number == 0:
            until("finished-1")
        if trial.number == 2:
            until("finished-0")
            Path("in-trial").write_text(str(trial.study.best_trial.number))
        return 0.5

    def callback(study, trial):
        saved = pickle.loads(pickle.dumps(study))
        Path(f"finished-{trial.number}").write_text(str(saved.best_trial.number))

    storage = sys.argv[1] or None
    if storage == "journal":
        storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("j"))
    study = optuna.create_study(storage=storage, study_name="tied", direction="maximize")
    study.optimize(objective, n_trials=3, callbacks=[callback])
    again = optuna.load_study(storage=storage, study_name="tied") if storage else study
    print(study.best_trial.number, again.best_trial.number)
"""


def check(lab, storage):
    assert lab.run(TIED, "--cpu-slots", "2", "--", storage).out == "0 0\n"
    assert [(lab.path / name).read_text() for name in ("in-trial", "finished-0")] == ["0", "0"]
    assert json.loads(lab.cli("best").out) == {"number": 0}


def test_in_memory_and_after_a_resume(lab):
    check(lab, "")
    assert lab.cli("resume", "--trials", "+1").out == "0 0\n"
    assert json.loads(lab.cli("status", "--json").out)["best_trial"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["journal", "sqlite:///study.db"])
def test_in_a_file(lab, storage):
    check(lab, storage)


@pytest.mark.cluster
def test_in_postgresql(lab, postgres):
    check(lab, postgres.url)
