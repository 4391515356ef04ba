"""--keep-checkpoints."""

from gpusched._record.trial_summary import TrialSummary, beyond_best


def test_resume_thins_the_checkpoints_of_a_finished_run(lab):
    source = """
    def objective(trial):
        (gpusched.current().checkpoint_dir / "model").touch()
        return abs(trial.number - 1)
    """
    lab.run(source, "--cpu-slots", 2, "--trials", 3)
    lab.cli("resume", "--keep-checkpoints", 1)
    assert [path.parts[-3] for path in lab.folder.glob("trials/*/checkpoint/model")] == ["1"]


def test_checkpoints_of_dominated_and_pruned_trials_go_first():
    rows = [("COMPLETE", (1, 1)), ("COMPLETE", (2, 0)), ("COMPLETE", (3, 9)), ("PRUNED", (0, 99))]
    trials = [TrialSummary(n, 0, state=state, values=v) for n, (state, v) in enumerate(rows)]
    assert beyond_best(trials, 2, ["minimize", "maximize"]) == [1, 3]
