"""Trials that overlap leave plain Python's values, and take turns only where they have to."""

import sys
import textwrap

import pytest
from lab import needs

CASE = """
import collections, copy, heapq, itertools, logging, random, time, types
import numpy as np, optuna
{top}

def objective(trial):
    {names}
    q = trial.suggest_int("q", 1, 9)
    time.sleep(0.03 * q)
{body}
    return q

study = optuna.create_study()
for q in (5, 2, 3, 6, 2, 4):
    study.enqueue_trial(dict(q=q))
study.optimize(objective, 6, catch=ValueError, callbacks=[globals()[n] for n in dir() if n == "callback"])
print(__name__, [t.value for t in study.trials], [t.user_attrs for t in study.trials], {shown})
"""

METER = """
class Meter:
    def __init__(self):
        self.total = self.count = 0
    def update(self, value):
        self.total += value
        self.count += 1
meter = Meter()
"""

# By name: the top level, the objective's body, and what the script prints at its end.
PARALLEL = {
    "additions": (
        "rows, seen, by_number, text = [], set(), {}, ''",
        "global text\nrows.append(q); seen.add(q); by_number[trial.number] = q; text += str(q)",
        "rows, sorted(seen), by_number, text, rows[study.best_trial.number]",
    ),
    "groups": (
        "groups, nested, tally = collections.defaultdict(list), {}, collections.Counter()",
        "groups[q % 2].append(q); nested.setdefault('all', []).append(q); tally[q] += 1",
        "groups, nested, tally",
    ),
    "counters": (
        "done, stats = 0, {'steps': 0}",
        "global done\ndone += 1; stats['steps'] += 10 * q; logging.debug('trial %d', done)",
        "done, stats",
    ),
    "meter": (METER, "meter.update(q)", "vars(meter)"),
    "record_with_a_tie": (
        "best, name, params = 9, 'adam', {}",
        "global best, name\nif q < best:\n    best, name = q, 'adam' if q == 2 else 'sgd'\n"
        "    params.update(number=trial.number)",
        "best, name, params, study.best_trial.number",
    ),
    "record_that_a_tie_breaks": (
        "best = {'loss': 9, 'number': None}",
        "if q <= best['loss']:\n    best['loss'] = q\n    best['number'] = trial.number",
        "best",
    ),
    "records_in_other_spellings": (
        "best, kept, pair, least = None, {'loss': 9}, (9, None), 9",
        "global best, pair, least\nif best is None or q < best['loss']:\n    best = {'loss': q, 'n': trial.number}\n"
        "if q < kept['loss']:\n    kept.update(loss=q, n=trial.number)\nif q < pair[0]:\n    pair = q, trial.number\n"
        "least = q if q < least else least",
        "best, kept, pair, least",
    ),
    "record_with_a_branch": (
        "best, kind = 9, 'even'",
        "global best, kind\nif q < best:\n    best = q\n    if q % 2:\n        kind = 'odd'\n    else:\n        kind = 'even'",
        "best, kind",
    ),
    "record_of_another_value": ("top = 0", "global top\ntop = max(top, q)", "top"),
    "scratch": (
        "model = None",
        "global model\nmodel = [q]\nmodel.append(1)\nq = model[0]",
        "model",
    ),
    "scratch_in_a_config": (
        "config = types.SimpleNamespace(rate=4, depth=1)",
        "config.rate = q\ntime.sleep(0.02)\nq = config.rate * config.depth",
        "config",
    ),
    "config_updated_from_the_parameters": (
        "config, args = {'q': 4, 'depth': 2}, types.SimpleNamespace(rate=4)",
        "config.update(trial.params)\nparams = {'rate': q}\nfor key, value in params.items():\n"
        "    setattr(args, key, value)\ntime.sleep(0.02)\nq = config['q'] * config['depth'] + args.rate",
        "config, args",
    ),
    "record_in_a_dataclass": (
        "import dataclasses\n@dataclasses.dataclass\nclass Tracker:\n    best: int = 9\n    who: int = None\n"
        "    def update(self, loss, who):\n        if loss < self.best:\n            self.best, self.who = loss, who\n"
        "tracker = Tracker()",
        "tracker.update(q, trial.number)",
        "tracker",
    ),
    "record_that_leaves_traces": (
        "import glob\ntop, kept = 0, {}",
        "global top\nif q > top:\n    top = kept[trial.number] = q\n    trial.set_user_attr('improved', True)\n"
        "    open(f'improved-{trial.number}', 'w').close()",
        "kept, sorted(glob.glob('improved-*'))",
    ),
    "first_of_each_kind": (
        "first, baseline, has_baseline = {}, None, False",
        "global baseline, has_baseline\nif q % 3 not in first:\n    first[q % 3] = q\n"
        "if not has_baseline:\n    baseline, has_baseline = q, True\nq -= baseline",
        "first, baseline",
    ),
    "best_so_far_in_a_callback": (
        "curve = []\ndef callback(study, trial):\n    curve.append(min(t.value for t in study.trials[: trial.number + 1]))",
        "pass",
        "curve",
    ),
    "own_cells": (
        "scores, large = np.zeros(6), np.zeros((6, 300_000))",
        "scores[trial.number] = q; large[trial.number] = q",
        "scores, large.mean(axis=1)",
    ),
    "shuffles": (
        "items, data = list(range(50)), np.arange(100).reshape(50, 2)",
        "random.shuffle(items); np.random.shuffle(data)",
        "sorted(items), sorted(data.tolist())",
    ),
    "shuffles_in_a_loop": (
        "folds = [np.arange(20), np.arange(30)]",
        "for fold in folds:\n    np.random.shuffle(fold)",
        "[sorted(fold.tolist()) for fold in folds]",
    ),
    "cache": (
        "cache = {}",
        "if q % 2 not in cache:\n    cache[q % 2] = [q % 2] * 3\nq += sum(cache[q % 2])",
        "sorted(cache.items())",
    ),
    "cached_function_and_committed_rows": (
        "import functools, sqlite3\n@functools.lru_cache\ndef load(q):\n    return [q]\nload(0)\n"
        "db = sqlite3.connect('rows.db')\ndb.executescript('drop table if exists t; create table t (q)')",
        "db.execute('insert into t values (?)', load(q)); db.commit()",
        "db.execute('select sum(q) from t').fetchall()",
    ),
    "loaded_on_first_use": (
        "data = None",
        "global data\nif data is None:\n    data = np.ones(3)\nq += data.sum()",
        "data",
    ),
    "best_kept_by_a_callback": (
        "model = best = None\ndef callback(study, trial):\n    global best\n"
        "    if study.best_trial.number == trial.number:\n        best = model",
        "global model\nmodel = {'number': trial.number}",
        "best, model",
    ),
    "old_value_assigned_by_some_trials": (
        "error, rate, level = None, 0.0, 1\nstatus = dict.fromkeys('ab')\n"
        "def check(q):\n    return None if q == 4 else q",
        "global error, rate, level\nif q > 2:\n    error, rate, level = check(q), [0.0, 0.5][q != 4], q - 3\n"
        "status['ab'[q % 2]] = check(q)",
        "error, rate, level, status",
    ),
    "old_value_assigned_to_a_cell": (
        "grid, cube = np.zeros((2, 2)), np.zeros((2, 2, 2))",
        "grid[q % 2, q // 6] = cube.reshape(2, 4)[q % 2][q // 6] = q != 4",
        "grid.tolist(), cube.tolist()",
    ),
    "old_value_assigned_in_a_record": (
        "best, note = float('inf'), None",
        "global best, note\nloss = -q if q < 6 else -np.inf\nif loss < best:\n    best = loss\n"
        "    if q:\n        note = {5: 'five'}.get(q)",
        "best, note",
    ),
    "environment_set_by_each_trial": (
        "import os\nos.environ['EACH'] = '4'",
        "os.environ['EACH'] = str(q)\ntime.sleep(0.02)\nq = int(os.environ['EACH']) + 1",
        "os.environ['EACH']",
    ),
    "environment_set_by_some_trials": (
        "import os, subprocess\nos.environ['GONE'] = '1'\nseen = []\n"
        "def callback(study, trial):\n    seen.append(os.getenv('SOME'))",
        "os.environ.setdefault('FIRST', '1')\nif q > 4:\n    os.environ['SOME'] = str(q)\n"
        "if q == 6:\n    del os.environ['GONE']\nq = int(subprocess.getoutput('echo $FIRST$SOME$GONE'))",
        "[os.getenv(name) for name in ('FIRST', 'SOME', 'GONE')], seen",
    ),
    "environment_filled_on_first_use": (
        "import os",
        "os.environ.setdefault('SAME', '1')\nq += int(os.environ.setdefault('OWN', str(q)))",
        "os.environ['SAME'], os.environ['OWN']",
    ),
    "last_study_attribute": (
        "",
        "trial.study.set_user_attr('last', q); study.set_user_attr(f'of {q}', trial.number)\n"
        "time.sleep(0.1 * (trial.number == 4))",
        "study.user_attrs",
    ),
    "files_that_trials_seek_in": (
        "import gzip\nnp.savez('sought.npz', rows=np.arange(9000))\narchive = np.load('sought.npz')\n"
        "with gzip.open('sought.gz', 'wt') as file:\n    file.write('12\\n34\\n')\n"
        "zipped, source, rewound = gzip.open('sought.gz'), open(__file__), open(__file__)",
        "source.seek(q); zipped.seek(q % 2 * 3)\n"
        "q = archive['rows'][q] + len(source.readline()) + int(zipped.readline()) + len([*rewound])\nrewound.seek(0)",
        "source.read(9), zipped.read()",
    ),
    "late_changes_by_one_trial": (
        "found, recent = False, collections.deque(maxlen=2)",
        "global found\nfound |= q == 5\nif q == 5:\n    recent.append(q)",
        "found, recent",
    ),
    "pruned_and_failed": (
        "before, after = [], []",
        "before.append(q)\nif q == 3: raise ValueError\nif q == 6: raise optuna.TrialPruned\n"
        "after.append(q)",
        "before, after",
    ),
}

IN_TURN = {
    "counter_as_key": ("n, models = 0, {}", "global n\nn += 1\nmodels[n] = q", "models"),
    "running_mean": (
        "n, mean = 0, 0.0",
        "global n, mean\nn += 1\nmean += (q - mean) / n",
        "n, mean",
    ),
    "length_as_value": ("rows = []", "rows.append(q)\nq = len(rows)", "rows"),
    "read_through_an_alias": (
        "rows = []\nviews = {'all': rows}",
        "rows.append(q)\nq = sum(views['all'])",
        "rows",
    ),
    "top_three": ("top = []", "heapq.heappush(top, q)\ndel top[3:]", "top"),
    "iterator": ("ids = itertools.count()", "trial.set_user_attr('id', next(ids))", "next(ids)"),
    "array_in_place": ("data = np.ones(10**6 * 2)", "np.multiply(data, q, out=data)", "data.sum()"),
    "same_change_twice": ("data = np.ones(3)", "data[:] = data * 2\nq = data[0]", "data"),
    "patience": (
        "best, stale = 9, 0",
        "global best, stale\nif q < best:\n    best, stale = q, 0\nelse:\n    stale += 1",
        "best, stale",
    ),
    "record_that_steers": (
        "best = 9",
        "global best\nif q < best:\n    best = q\n    q -= 1",
        "best",
    ),
    "pool_of_items": ("free = [*range(9)]", "q = free.pop()", "free"),
    "by_reflection": ("total = 0", "globals()['total'] = globals()['total'] + q", "total"),
    "steered_by_a_callback": (
        "scale = 1\ndef callback(study, trial):\n    global scale\n    scale += 1",
        "q *= scale",
        "scale",
    ),
    "default_argument": ("def note(q, seen=[]):\n    seen.append(q)\n    return sum(seen)", "q = note(q)", "0"),
    "function_attribute": ("def count():\n    count.n += 1\n    return count.n\ncount.n = 0", "q = count()", "count.n"),
    "subclass_of_a_librarys_class": (
        "class Keeper(logging.Handler):\n    def emit(self, record):\n        self.lines = [*self.lines, record.msg]\n"
        "keeper, log = Keeper(), logging.getLogger('kept')\nkeeper.lines, log.propagate = [], False\nlog.addHandler(keeper)",
        "log.warning(q)",
        "keeper.lines",
    ),
    "text_buffer": ("import io\nlog = io.StringIO()", "print(q, file=log)", "repr(log.getvalue())"),
    "rotation": ("folds = [0, 1, 2, 3]", "global folds\nfolds = folds[1:] + folds[:1]\nq = folds[0] + 0 * random.random()", "folds"),
    "earlier_trials_by_number": (
        "losses = {}",
        "losses[trial.number] = q\nq = sum(losses.get(t.number, 0) for t in trial.study.trials)",
        "losses",
    ),
    "same_change_in_some_trials": ("names = ['a']", "chosen = names\nif q < 6:\n    chosen += ['b']", "names"),
    "generic_class": (
        "import typing\nclass Box(typing.Generic[typing.AnyStr]):\n    total = 1\nbox = Box()",
        "box.total *= q",
        "box.total",
    ),
    "counter_that_a_record_resets": ("best, since = 9, 0", "global best, since\nsince += 1\nif q < best:\n    best, since = q, 0", "best, since"),
    "old_value_assigned_and_shown": ("error = None", "global error\nlogging.debug(error)\nif q > 2:\n    error = {5: 1, 3: 2, 6: 3}.get(q)", "error"),
    "environment_as_a_counter": ("import os", "os.environ['COUNT'] = str(int(os.getenv('COUNT', 0)) + q)", "os.environ['COUNT']"),
    "file_read_on": ("source = open(__file__)", "q = len(source.readline())", "source.readline()"),
    "warm_start": ("previous = 0", "global previous\nq, previous = q + previous, q", "previous"),
}  # fmt: skip

WITH_LIBRARIES = {
    "frames": (
        "import pandas as pd\ntable, oof = pd.DataFrame(columns=['q']), pd.DataFrame({'id': [1, 2]})\n"
        "log = pd.DataFrame(columns=['q'])",
        "table.loc[trial.number] = [q]; oof[f'trial_{trial.number}'] = q; log.loc[len(log)] = [q]",
        "table.to_dict(), oof.to_dict(), log.to_dict()",
    ),
    "cells_of_frames": (
        "import pandas as pd\nwide, grid = pd.DataFrame(0.0, ['a', 'b'], range(6)), pd.DataFrame(0, range(2), range(6))\n"
        "sparse = pd.DataFrame()",
        "wide.loc['a', trial.number] = q; grid[trial.number] = [q / 2, 0]; sparse.loc[trial.number, 'q'] = q",
        "wide.to_dict(), grid.to_dict(), sparse.to_dict()",
    ),
    "scaler": (
        "from sklearn.preprocessing import StandardScaler\nscaler = StandardScaler()",
        "scaler.fit_transform([[1.0], [3.0]])",
        "scaler.mean_",
    ),
    "lightgbm_dataset": (
        "import lightgbm\ndata = lightgbm.Dataset(np.arange(99.0).reshape(-1, 1), np.arange(99.0))",
        "q += lightgbm.train({'verbose': -1, 'num_threads': 1}, data, q).num_trees()",
        "0",
    ),
    "loader_and_frozen_model": (
        "import torch\nloader = torch.utils.data.DataLoader(torch.ones(8, 1), 2, shuffle=True)\n"
        "frozen, scaler = torch.nn.Linear(1, 1), torch.amp.GradScaler('cpu')",
        "frozen.eval()\nwith torch.no_grad():\n    q += sum(len(frozen(batch)) for batch in loader)\n"
        "scaler.scale(torch.ones(1))",
        "frozen.training",
    ),
    "data_module": (
        "import lightning\nclass Data(lightning.LightningDataModule):\n    def __init__(self):\n        super().__init__()\n"
        "        self.size = 1\n    def setup(self, stage):\n        self.rows = [random.random()] * self.size\ndata = Data()",
        "data.size = q\ndata.setup('fit')\ndata.trainer = lightning.Trainer(logger=False)\nq = len(data.rows)",
        "data.size",
    ),
    "best_torch_model": (
        "import torch\nbest, best_model, weights = 9, None, None",
        "global best, best_model, weights\nmodel = torch.nn.Linear(1, 1)\n"
        "torch.nn.init.constant_(model.bias, trial.number)\nif q < best:\n"
        "    best, best_model, weights = q, model, copy.deepcopy(model.state_dict())",
        "best_model, best_model.bias, weights['bias']",
    ),
}

LIBRARIES_IN_TURN = {
    "concatenated_frame": (
        "import pandas as pd\ntable = pd.DataFrame({'q': [0]})",
        "global table\ntable = pd.concat([table, pd.DataFrame({'q': [q]})])",
        "table.q.tolist()",
    ),
    "model_trained_in_place": (
        "import torch\ntorch.manual_seed(0)\nmodel = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1))\n"
        "optimizer = torch.optim.Adam(model.parameters())",
        "optimizer.zero_grad()\nloss = (model(torch.tensor([[1.0], [q]])) - q).pow(2).sum()\n"
        "loss.backward(); optimizer.step(); q = loss.item()",
        "model.state_dict()",
    ),
    "parameters_set_on_an_estimator": (
        "from sklearn.linear_model import Ridge\nridge = Ridge(alpha=3)",
        "ridge.set_params(alpha=q)",
        "ridge",
    ),
    "estimator_fitted_further": (
        "from sklearn.preprocessing import StandardScaler\nscaler = StandardScaler()",
        "q = scaler.partial_fit([[q]]).mean_[0]",
        "scaler.mean_",
    ),
}  # fmt: skip


def cases_that_took_turns(lab, cases, *options):
    for name, (top, body, shown) in cases.items():
        names, body = body.split("\n", 1) if body.startswith("global ") else ("", body)
        source = CASE.format(top=top, names=names, body=textwrap.indent(body, "    "), shown=shown)
        lab.write(source, f"{name}.py", prelude="")
    script = lab.write("".join(f"import {name}\n" for name in cases))
    plain = lab.spawn(sys.executable, script).finish()
    for path in lab.path.glob("improved-*"):
        path.unlink()
    run = lab.cli("run", script, "--cpu-slots", 3, *options)
    assert run.out.splitlines() == plain.out.splitlines()
    notices = [line for line in run.err.splitlines() if "one at a time" in line]
    assert all("--discard-state" in line and ", line " in line for line in notices)
    return [name for name in cases for line in notices if f"({name}.py" in line]


@pytest.mark.slow
def test_what_can_be_merged_stays_parallel(lab):
    assert cases_that_took_turns(lab, PARALLEL) == []


@pytest.mark.slow
def test_anything_else_takes_turns_and_says_so_once(lab):
    assert cases_that_took_turns(lab, IN_TURN) == [*IN_TURN]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_new_interpreters_give_the_same(lab, method):
    cases = {name: PARALLEL[name] for name in ("additions", "record_with_a_tie", "own_cells")}
    cases["running_mean"] = IN_TURN["running_mean"]
    assert cases_that_took_turns(lab, cases, "--start-method", method) == ["running_mean"]


@pytest.mark.frameworks
@needs("torch", "pandas", "sklearn", "lightgbm", "lightning")
def test_a_librarys_bookkeeping_is_no_conflict_and_learnt_numbers_are_data(lab):
    cases = WITH_LIBRARIES | LIBRARIES_IN_TURN
    assert cases_that_took_turns(lab, cases) == [*LIBRARIES_IN_TURN]
