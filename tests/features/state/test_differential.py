"""Generated scripts end with the same values, variables and files as under plain Python."""

import random
import sys
import textwrap

import pytest

HELPER = """
count = 0
seen = []
table = {"a": 0}

def note(value):
    global count
    count += 1
    seen.append(value)

class Registry:
    entries = {}
    total = 0
"""

HEAD = """
import argparse, collections, dataclasses, functools, heapq, types
import numpy as np
import helper
from helper import seen, table

optuna.logging.set_verbosity(optuna.logging.ERROR)

@dataclasses.dataclass
class Record:
    value: float
    tags: list

class Slotted:
    __slots__ = ("a", "b")

def show(value, seen):
    '''Its structure, and which of its parts are one object.'''
    if isinstance(value, (type(None), int, float, str, np.generic)):
        return repr(value)
    if isinstance(value, tuple):
        return [show(item, seen) for item in value]
    if id(value) in seen:
        return f"the same as {seen[id(value)][0]}"
    seen[id(value)] = len(seen), value
    if isinstance(value, np.ndarray):
        parts = value.tolist()
    elif isinstance(value, set):
        parts = sorted(map(repr, value))
    elif isinstance(value, dict):
        parts = [(repr(key), show(item, seen)) for key, item in value.items()]
    elif isinstance(value, (list, collections.deque)):
        parts = [show(item, seen) for item in value]
    elif isinstance(value, types.FunctionType):
        parts = value(1)
    else:
        names = getattr(value, "__slots__", None) or sorted(vars(value))
        parts = {name: show(getattr(value, name, None), seen) for name in names}
    return [type(value).__name__, parts]
"""

# By kind: first values, and what code may do to V, given a float x and a small integer k.
KINDS = {
    "number": (
        ["0", "1.5"],
        [
            "V += 1", "V = V + x", "V = k", "V = min(V, x)", "V *= 2", "if x < V: V = x", "V -= k",
            "V = max(x, V)", "if x >= V: V = x; helper.fresh = trial.number", "if k: V = 0",
            "x = x + V % 2", "print(V, file=sys.stderr)",
        ],
    ),
    "text": (["''"], ["V += str(k)", "V = 'k%d' % k", "V = V[1:]"]),
    "anything": (
        ["None"],
        [
            "V = Record(x, [k])", "V = (x, [k])", "V = None", "V = shared", "V = np.arange(k)",
            "V = lambda y, k=k: y + k", "V = {'k': k}; shared.append(V)",
            "if isinstance(V, Record): V.tags.append(k)", "if isinstance(V, dict): V['x'] = x",
        ],
    ),
    "list": (
        ["[]", "[3, 1, 2]", "list(range(500))"],
        [
            "V.append(x)", "V += [k, x]", "V = V + [k]", "V.insert(0, k)", "V.sort()",
            "if V: V.pop()", "if V: V[len(V) // 3] = x", "del V[:1]", "V[:] = [k]", "V.reverse()",
            "heapq.heappush(V, x)", "if k == 0: V.clear()", "put(V, x)",
            "V.append(len(V))", "V.extend([trial.number] * k)",
        ],
    ),
    "dict": (
        ["{}", "{0: 1, 'a': 2}", "dict.fromkeys(range(500), 0)", "collections.OrderedDict(a=1)"],
        [
            "V[k] = x", "V['a'] = k", "V[k] = V.get(k, 0) + 1", "V.pop(k, None)",
            "V[k] = V.pop(k, 0)", "V.update({k: x, 'b': k})", "V.clear(); V[k] = 1",
            "V[300 + k] = x", "V[trial.number] = x", "if k not in V: V[k] = x", "V.setdefault(k, x)",
        ],
    ),
    "groups": (
        ["{}", "collections.defaultdict(list)"],
        ["V.setdefault(k, []).append(x)", "for group in V.values(): group.append(k)"],
    ),
    "rows": (
        ["[{'n': 0} for _ in range(3)]", "[{'n': 0} for _ in range(150)]"],
        ["V[k]['n'] += 1", "V.append({'n': k})", "V[-1]['x'] = x", "row = V[-2]; row['k'] = k"],
    ),
    "set": (["set()", "set(range(500))"], ["V.add(k)", "V.discard(k + 1)", "V |= {x}"]),
    "counter": (["collections.Counter()"], ["V[k] += 1", "V.update('ab'[:k])"]),
    "deque": (["collections.deque(maxlen=3)"], ["V.append(x)", "V.appendleft(k)", "V.rotate()"]),
    "array": (
        ["np.zeros(3)", "np.full((3, 5000), np.nan)"],
        ["V[k] = x", "V += x", "V.flat[k + 1 :: 700] = k", "V = V * 2", "V[...] = k", "np.add(k, 1, out=V[..., 1:2])"],
    ),
    "object": (
        ["argparse.Namespace()", "types.SimpleNamespace(a=1)", "Record(0, [])", "Slotted()"],
        ["V.a = x", "V.b = [k]", "setattr(V, 'a', k)", "if hasattr(V, 'b'): del V.b"],
    ),
}  # fmt: skip
ELSEWHERE = [
    "helper.note(x)", "helper.table['a'] += k", "helper.count = k", "helper.fresh = [x]",
    "helper.Registry.entries[k] = x", "helper.Registry.total += 1",
    "if k == 1: raise optuna.TrialPruned", "if x > 0.8: raise ValueError",
]  # fmt: skip
FILES = [
    "PATH.write_text(str(trial.number))",
    "PATH.write_text(str(k)); time.sleep(0.03); trial.set_user_attr('read', PATH.read_text())",
    "PATH.write_text((PATH.read_text() if PATH.exists() else '') + str(k))",
    "with open(PATH, 'a') as log: print(trial.number, file=log)",
    "if k == 2: PATH.write_text(str(trial.number))",
]
# Where a case keeps its variables. Each leaves `objective`, `callback` and `variables`.
HOMES = {
    "globals": """
{first}
def objective(trial):
    global {names}
{trial}
def callback(study, trial):
    global {names}
{callback}
variables = lambda: [{names}]
""",
    "closure": """
def make():
{first_inside}
    def work(trial):
        nonlocal {names}
{trial_inside}
    def objective(trial):
        try:
            return work(trial)
        finally:
            helper.table["seen"] = str(show([{names}], {{}}))[:200]
    def callback(study, trial):
        nonlocal {names}
{callback_inside}
    return objective, callback, lambda: [{names}]
objective, callback, variables = make()
""",
    "object": """
class Objective{case}:
    def __init__(self):
{first_deep}
    def __call__(self, trial):
{trial_inside}
    def callback(self, study, trial):
{callback_inside}
objective = Objective{case}()
callback, variables = objective.callback, lambda: objective
""",
    "partial": """
box = {{}}
{first}
def work(box, trial):
{trial}
def callback(study, trial):
{callback}
objective, variables = functools.partial(work, box), lambda: box
""",
}


def generated_case(rng, case, most_statements):
    """Long objectives nearly always conflict, and short ones often stay side by side."""
    home = list(HOMES)[case % len(HOMES)]
    spelling = {"object": "self.{}", "partial": "box['{}']"}.get(home, "{}")
    kinds = {
        spelling.format(f"v{case}_{i}"): kind
        for i, kind in enumerate(rng.sample([*KINDS], min(6, most_statements)))
    }

    def statements(count, further):
        chosen = [rng.choice([*kinds.items()]) for _ in range(count)]
        lines = [rng.choice(KINDS[kind][1]).replace("V", name) for name, kind in chosen]
        return rng.sample(lines + further, count + len(further))

    draw = "x, k = trial.suggest_float('x', 0, 1), trial.suggest_int('k', 0, 2)"
    others = rng.sample(ELSEWHERE, 2 if most_statements > 6 else rng.randrange(2))
    others += [
        line.replace("PATH", f"Path('file{case}')")
        for line in rng.sample(FILES, rng.randrange(3) // 2)
    ]
    # Few values, so that there are ties. Their sums are exact in any order.
    queued = [{"x": rng.choice([0.125, 0.25, 0.5, 0.875]), "k": rng.randrange(3)} for _ in range(6)]
    blocks = {
        "first": [f"{name} = {rng.choice(KINDS[kind][0])}" for name, kind in kinds.items()],
        "trial": [
            draw,
            *statements(most_statements, [*others, "time.sleep(0.04 * k)"]),
            "return x",
        ],
        "callback": [
            "x, k = trial.params['x'], trial.params['k']",
            *statements(rng.randrange(3), []),
        ],
    }
    fields = {"names": ", ".join(kinds), "case": case}
    for name, lines in blocks.items():
        depth = 0 if name == "first" else 1
        for suffix, more in ("", 0), ("_inside", 1), ("_deep", 2):
            fields[name + suffix] = textwrap.indent("\n".join(lines), "    " * (depth + more))
    return HOMES[home].format(**fields) + textwrap.dedent(f"""
        study = optuna.create_study()
        for params in {queued}:
            study.enqueue_trial(params)
        for trials in {rng.choice([[6], [6], [3, 3]])}:
            study.optimize(objective, trials, catch=ValueError, callbacks=[callback][:{rng.randrange(3) // 2}])
        of_helper = [helper.count, helper.seen, helper.table, getattr(helper, "fresh", None)]
        of_class = [helper.Registry.entries, helper.Registry.total]
        files = [sorted(path.read_text().split()) for path in Path().glob('file{case}')]
        print({case}, [(t.state.name, t.value, t.user_attrs) for t in study.trials], files, show([variables(), shared, of_helper, of_class], {{}}))
    """)  # fmt: skip


def generated_script(seed, cases, most_statements):
    rng = random.Random(seed)
    put = "shared = []\ndef put(items, value):\n    if items:\n        items[-len(items) // 2] = value\n"
    return (
        HEAD
        + put
        + "".join(generated_case(rng, seed + case, most_statements) for case in range(cases))
    )


@pytest.mark.parametrize(
    ("method", "slots", "seed", "cases", "most_statements"),
    [
        pytest.param("fork", 1, 0, 4, 9, marks=pytest.mark.slow),
        ("fork", 3, 100, 8, 2),
        pytest.param("fork", 1, 200, 16, 9, marks=pytest.mark.slow),
        pytest.param("fork", 3, 300, 40, 1, marks=pytest.mark.slow),
        pytest.param("fork", 3, 400, 24, 3, marks=pytest.mark.slow),
        pytest.param("forkserver", 3, 500, 8, 2, marks=pytest.mark.slow),
        pytest.param("spawn", 2, 600, 2, 3, marks=pytest.mark.slow),
    ],
)
def test_generated_scripts_end_as_under_plain_python(
    lab, method, slots, seed, cases, most_statements
):
    lab.write(HELPER, "helper.py", prelude="")
    script = lab.write(generated_script(seed, cases, most_statements))
    plain = lab.spawn(sys.executable, script).finish().out.splitlines()
    for path in lab.path.glob("file*"):
        path.unlink()
    run = lab.cli("run", script, "--cpu-slots", slots, "--start-method", method)
    assert len(plain) == cases
    for expected, got in zip(plain, run.out.splitlines(), strict=True):
        assert got == expected
