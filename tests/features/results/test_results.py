"""`list`, `best` and `compare`."""

import json
import shlex

import pytest
import yaml

ODD = 'it\'s "$HOME" `x`; é\n*'
STUDY = f"""
def objective(trial):
    x = trial.suggest_int("x", 0, int(sys.argv[1]))
    trial.suggest_categorical("text", [{ODD!r}])
    trial.suggest_categorical("looks", ["1e-3"])
    trial.suggest_categorical("tiny", [1e-5])
    print("output of", trial.number)
    return -abs(x - 2)

study = optuna.create_study(direction="maximize", sampler=optuna.samplers.BruteForceSampler())
study.optimize(objective)
"""


@pytest.mark.slow
def test_runs_are_listed_and_compared_and_the_winner_is_taken(lab):
    assert json.loads(lab.cli("list", "--json").out) == {"runs": []}
    lab.run(STUDY, "--cpu-slots", 2, "--", 1)
    first = lab.folder
    said = lab.run(STUDY + "# edited", "--cpu-slots", 1, "--", 3).err
    second, best = lab.folder, lab.study().best_trial
    assert "gpusched: a study, to maximize" in said

    printed = lab.cli("best")
    assert json.loads(printed.out) == best.params and f"trial {best.number}, 0" in printed.err
    as_yaml = lab.cli("best", "--format", "yaml").out
    assert yaml.safe_load(as_yaml) == best.params and "'1e-3'" in as_yaml
    words = lab.cli("best", second.name, "--format", "args").out
    echoed = lab.spawn("bash", "-c", f"printf '%s\\0' {words}").finish().out
    assert echoed.split("\0")[:-1] == ["--x=2", f"--text={ODD}", "--looks=1e-3", "--tiny=1e-05"]
    assert lab.cli("logs", "best").out == f"output of {best.number}\n"
    replayed = lab.cli("replay", "best").err
    assert f"Trial {best.number} finished: 0" in replayed
    assert replayed.count("A new study created") <= 1  # the script's own
    assert "nor the word best" in lab.cli("logs", "bets", status=2).err

    (first / "events.jsonl").touch()  # the order is that of the starts
    (newer := first.with_name("newer")).mkdir()
    (newer / "events.jsonl").write_text('{"format": 99}\n')
    runs = json.loads(lab.cli("list", "--json").out)["runs"]
    assert [(run["dir"], run["state"], run["trials"], run["best_value"]) for run in runs] == [
        (str(newer), "unreadable", 0, None),
        (str(second), "finished", 4, 0),
        (str(first), "finished", 2, -1),
    ]
    row = " ".join(lab.cli("list").out.splitlines()[-1].split())
    assert row.startswith(first.name) and row.endswith("2 -1 run study.py --cpu-slots 2 -- 1")

    rows = [" ".join(line.split()) for line in lab.cli("compare", first, second).out.splitlines()]
    assert {"--cpu-slots 2 1", "arguments 1 3", "x 1 2", "x 0 to 1 0 to 3"} <= set(rows)
    differences = rows[rows.index("Command, where it differs") :]
    assert sum(row.startswith("study.py ") for row in differences) == 1
    assert not any(row.startswith(("text", "sampler", "program")) for row in differences)
    same = lab.cli("compare", first, first).out
    assert "Command: the same\nCode: the same\nSpace: the same" in same


def test_the_best_of_a_sweep_is_what_its_command_got(lab):
    (lab.path / "space.yaml").write_text(
        "parameters:\n"
        "  layers: {values: [[64, 32]]}\n"
        "  batch: {distribution: q_uniform, min: 8, max: 64, q: 8}\n"
    )
    command = "sh", "-c", 'printf "%s\\n" "$@" > got; echo loss=1', "sh", "${args_no_hyphens}"
    typed = "-p", "python=choice(3.10)", "-p", "on=choice(true)", "--space", "space.yaml"
    goal = "--metric", "loss", "--direction", "min", "--trials", 1, "--cpu-slots", 1
    lab.cli("sweep", *typed, *goal, "--", *command)
    got = (lab.path / "got").read_text().splitlines()
    assert shlex.split(lab.cli("best", "--format", "args").out) == got
    assert "python=3.10" in got
    data = json.loads(lab.cli("best").out)
    assert f"batch={data.pop('batch')}" in got
    assert data == {"layers": [64, 32], "python": 3.1, "on": True}


def test_a_nested_parameter_is_printed_in_the_form_that_its_script_got(lab):
    argument = "--opt={'lr': 0.1}"
    lab.write("import sys; print(sys.argv[1]); print('loss=1')", "t.py", prelude="")
    (lab.path / "space.yaml").write_text(
        "program: t.py\nmethod: grid\nmetric: {name: loss, goal: minimize}\n"
        "parameters: {opt: {parameters: {lr: {value: 0.1}}}}"
    )
    lab.cli("sweep", "--space", "space.yaml", "--cpu-slots", 1)
    assert lab.log(0, "output.log").splitlines()[0] == argument
    assert shlex.split(lab.cli("best", "--format", "args").out) == [argument]


def test_several_objectives_give_the_front_and_no_result_gives_nothing(lab):
    source = """
def objective(trial):
    trial.suggest_int("n", 0, 9)
    return [(1, 1), (2, 2), (3, 0), (0, 1 / 0 if trial.number == 3 else 0)][trial.number]

study = optuna.create_study(directions=["minimize", "maximize"])
study.set_metric_names(["loss", "speed"])
"""
    lab.run(source, "--cpu-slots", 2, "--trials", 4)
    trials = lab.study().trials
    assert json.loads(lab.cli("best").out) == [trials[0].params, trials[1].params]
    assert "front: 0, 1." in lab.cli("logs", "best", status=2).err
    assert "Pareto front: 2 trials:\n  Trial  loss  speed  n\n  0 " in lab.cli("status").out
    lab.run(source, "--cpu-slots", 1, "--trials", 0)
    refused = lab.cli("best", status=2)
    assert refused.out == "" and "no trial is complete" in refused.err
