"""What `auto` chooses, what templates learn, and what reaches a new interpreter."""

import json

import pytest

SIMPLE = "optuna.create_study().optimize(lambda trial: 0, 1)\n"
# As nvmlInit leaves one on recent drivers.
DRIVERS_THREAD = """
import ctypes; c, thread = ctypes.CDLL(None), ctypes.c_ulong()
c.pthread_create(ctypes.byref(thread), None, c.pause, None)
assert c.pthread_setname_np(thread, b"cuda00001400006") == 0
"""


@pytest.mark.parametrize(
    ("top_level", "reason"),
    [
        ("import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)", "CUDA has been started"),
        (
            "import threading\n"
            "threading.Thread(target=time.sleep, args=[600], name='loader', daemon=True).start()",
            "this process runs another thread (loader)",
        ),
        (
            "import ctypes; c = ctypes.CDLL(None)\n"
            "c.pthread_create(ctypes.byref(ctypes.c_ulong()), None, c.pause, None)",
            "this process runs another thread (a library's",
        ),
        ("import ctypes; ctypes.CDLL('libcuda.so.1')", None),
        (DRIVERS_THREAD, None),
        (DRIVERS_THREAD + "ctypes.CDLL('libcuda.so.1').cuInit(0)", "CUDA has been started"),
        ("import tqdm; list(tqdm.tqdm(range(3)))", None),
        ("import numpy; numpy.ones((500, 500)) @ numpy.ones((500, 500))", None),
    ],
)
def test_auto_forks_only_where_that_is_safe(lab, top_level, reason):
    (gpu,) = lab.machine(1)
    source = f"""{top_level}
def objective(trial):
    import ctypes, fake_gpu
    assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 3
    print(*fake_gpu.visible())
    return 0
"""
    job = lab.run(source, "--trials", 1)
    assert (f"forkserver, not fork: {reason}" if reason else "start method: fork)") in job.err
    assert lab.log(0, "output.log") == f"{gpu.uuid}\n"


def test_a_forced_fork_is_refused_once_cuda_has_started(lab):
    lab.machine(1)
    source = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)\n" + SIMPLE
    assert "cannot be fork" in lab.run(source, "--start-method", "fork", status=2).err


def imports_of(lab, name):
    return len((lab.path / f"{name}.imports").read_text())


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_late_imports_are_learned_unless_that_could_change_a_result(lab, method):
    lab.machine(1)
    counts = "open(f'{__name__}.imports', 'a').write('.')\n"
    for name, body in [
        ("harmless", "import os; COPY = dict(os.environ)" + DRIVERS_THREAD),
        ("starts_cuda", "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"),
        ("reads_mask", "import os; MASK = os.getenv('CUDA_VISIBLE_DEVICES')"),
        ("configured", "import os; BACKEND = os.environ.get('BACKEND')"),
    ]:
        lab.write(counts + body, f"site-packages/{name}.py", prelude="")
    lab.write(counts, "own.py", prelude="")
    source = """
    sys.path.append(os.path.abspath("site-packages"))

    def objective(trial):
        import ctypes
        assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 3
        import starts_cuda, harmless, own, reads_mask
        assert reads_mask.MASK == "0"
        os.environ["BACKEND"] = "jax"
        import configured
        assert configured.BACKEND == "jax"
        return 0
    """
    job = lab.run(source, "--trials", 6, "--start-method", method)
    assert [trial["state"] for trial in lab.trials()] == ["COMPLETE"] * 6
    assert imports_of(lab, "harmless") == 3  # the first trial, a dropped template, the last one
    assert imports_of(lab, "own") == imports_of(lab, "configured") == 6
    assert "Each trial imports starts_cuda itself" in job.err


UNPICKLABLE = """
import threading

class Trainer:
    def __init__(self):
        self.parts = {"lock": threading.Lock()}

trainer = Trainer()

def helper():
    return len(trainer.parts)

def objective(trial):
    return helper()
"""


def test_an_unpicklable_capture_works_under_fork(lab):
    lab.run(UNPICKLABLE, "--cpu-slots", 1, "--trials", 1)
    assert lab.study().best_value == 1


def test_an_unpicklable_capture_is_named_once_before_any_trial(lab):
    thread = "threading.Thread(target=time.sleep, args=[600], name='loader', daemon=True).start()"
    job = lab.run(UNPICKLABLE + thread, "--cpu-slots", 1, "--trials", 5, status=2)
    assert job.err.count("`trainer.parts` cannot be pickled") == 1
    assert "another thread (loader)" in job.err and "inside the objective" in job.err
    assert not (lab.path / "gpusched-runs").exists()


def test_the_scripts_cached_functions_arrive_unless_they_hold_results(lab):
    source = """
    import functools

    @functools.lru_cache(maxsize=9)
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    class Data:
        @functools.cached_property
        def size(self):
            return fibonacci(10)

    def objective(trial):
        return Data().size + 100 * fibonacci.cache_info().maxsize
    """
    options = "--cpu-slots", 1, "--trials", 1, "--start-method", "forkserver"
    lab.run(source, *options)
    assert lab.study().best_value == 955
    assert "fibonacci.cache_clear()" in lab.run(source + "fibonacci(2)", *options, status=2).err


def test_what_an_own_module_cannot_send_stops_the_run_only_if_it_has_changed(lab):
    lab.write("import threading\nSTATE, SIZE = {'lock': threading.Lock()}, 1", "cfg.py", prelude="")
    source = "import cfg\ncfg.SIZE = 4\ndef objective(trial):\n    return cfg.SIZE + len(cfg.STATE)"
    options = "--cpu-slots", 1, "--trials", 1, "--start-method", "forkserver"
    assert "Warning" not in lab.run(source, *options).err and lab.study().best_value == 5
    changed = lab.run(source + "\ncfg.STATE['rate'] = 2", *options, status=2)
    assert "`cfg.STATE` cannot be pickled" in changed.err


def test_what_the_script_has_set_in_any_library_arrives(lab):
    library = """
    LIMIT, OPTIONS, _scale, _mode, _tables = 1, {"a": 0}, 1, "slow", {}

    def configure(scale):
        global _scale
        _scale = scale

    def register(name):
        _tables[name] = 1

    class _Holder:
        level = 0

    def set_level(level):
        _Holder.level = level

    def get_level():
        return _Holder.level

    def state():
        return [LIMIT, OPTIONS, _scale, _tables, get_level()]
    """
    lab.write(library, "site-packages/library.py", prelude="")
    source = """
    sys.path.append(os.path.abspath("site-packages"))
    import library, numpy as np
    from library import configure
    library.LIMIT, library.OPTIONS["a"] = 2, 3
    configure(4), library.set_level(5)
    library.register("mine")
    np.set_printoptions(precision=2)
    data = np.zeros(4)
    tail = data[2:]

    def objective(trial):
        data[3] = 7
        trial.set_user_attr("seen", [*library.state(), str(np.ones(1) / 3), tail[1]])
        return 0
    """
    lab.run(source, "--cpu-slots", 1, "--trials", 1, "--start-method", "forkserver")
    assert lab.study().trials[0].user_attrs["seen"] == [2, {"a": 3}, 4, {"mine": 1}, 5, "[0.33]", 7]


def test_large_data_is_sent_at_most_once_and_each_trial_has_its_own_view(lab, method):
    source = """
    import numpy

    class Data:
        def __getstate__(self):
            print("pickled")
            return vars(self)

    data = Data()
    data.whole = numpy.ones(2**22)
    data.strided = numpy.ones((2**16, 2))[:, 0]

    def is_mapped(array):
        for line in open("/proc/self/maps"):
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            if start <= array.ctypes.data < end:
                return "gpusched" in line or "(deleted)" in line

    def objective(trial):
        trial.set_user_attr("mapped", [is_mapped(data.whole), is_mapped(data.strided)])
        data.whole[0] += 1
        return data.whole.sum() + data.strided.sum()
    """
    options = "--cpu-slots", 2, "--trials", 3, "--start-method", method, "--discard-state"
    job = lab.run(source, *options)
    assert job.out == ("" if method == "fork" else "pickled\n")
    assert [trial["values"] for trial in lab.trials()] == [[2**22 + 1 + 2**16]] * 3
    assert lab.study().trials[2].user_attrs["mapped"] == [method != "fork"] * 2  # so not a copy


LIBRARY = """
from sys import version_info

class Lazy:  # as in six: it pickles, but does not unpickle
    def __init__(self):
        self.loaded = {}
    def __getattr__(self, name):
        return self.loaded[name] if name in self.loaded else getattr(object, name)

class Missing:
    pass

moves, MISSING, LIMIT, OPTIONS, _scale = Lazy(), Missing(), 1, {"shift": 0}, 1

def configure(scale, shift):
    global _scale
    _scale, OPTIONS["shift"] = scale, shift

def compute(default=MISSING):
    assert default is MISSING and version_info.major == 3
    return LIMIT * _scale + OPTIONS["shift"]
"""


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_libraries_outside_site_packages_run_and_settings_arrive(lab, method, tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    (project / "edited.py").write_text(LIBRARY)
    origin = {"url": project.as_uri(), "dir_info": {"editable": True}}
    lab.write(json.dumps(origin), "vendor/edited-1.dist-info/direct_url.json", prelude="")
    lab.write(LIBRARY, "vendor/targeted.py", prelude="")
    lab.write("targeted.py,,\n", "vendor/targeted-1.dist-info/RECORD", prelude="")
    lab.write("from sys import version_info\nSIZE = 1", "vendor/cfg.py", prelude="")
    source = f"""
    sys.path += ["vendor", {str(project)!r}]
    import cfg, edited, targeted
    cfg.SIZE, edited.LIMIT, targeted.LIMIT = 2, 3, 4
    edited.configure(10, 5)

    def objective(trial):
        trial.set_user_attr("seen", [cfg.SIZE, edited.compute(), targeted.compute()])
        return 0
    """
    job = lab.run(source, "--cpu-slots", 1, "--trials", 1, "--start-method", method)
    assert lab.study().trials[0].user_attrs["seen"] == [2, 35, 4] and "Warning" not in job.err


REGISTRY = """
import threading

MISSING = object()

class Config:
    __slots__ = ("values", "tags")
    def __init__(self):
        self.values, self.tags = {"scale": 1, "shift": MISSING}, {"a", "b", "c"}

class Guarded:
    def __init__(self):
        self.lock, self.level = threading.Lock(), 0

class Lazy:  # it pickles, but does not unpickle
    def __init__(self):
        self.loaded = {}
    def __getattr__(self, name):
        return self.loaded[name] if name in self.loaded else getattr(object, name)

CONFIG, PLUGINS, _PRIVATE = Config(), Config(), Config()
GUARDED, UNTOUCHED, LAZY = Guarded(), Guarded(), Lazy()
"""
PACKAGE = """
from . import registry

def configure(scale):
    registry.CONFIG.values["scale"] = registry._PRIVATE.values["scale"] = scale
    registry.GUARDED.level = registry.LAZY.loaded["level"] = scale

def scales():
    assert registry.CONFIG.values["shift"] is registry.MISSING and "p" in registry.PLUGINS.tags
    return [registry.CONFIG.values["scale"], registry._PRIVATE.values["scale"]]
"""


def test_what_a_package_changed_in_place_arrives_or_stops_the_run(lab, tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    origin = {"url": project.as_uri(), "dir_info": {"editable": True}}
    lab.write(json.dumps(origin), "vendor/edited-1.dist-info/direct_url.json", prelude="")
    record = "".join(f"targeted/{name}.py,,\n" for name in ("__init__", "registry", "plugin"))
    lab.write(record, "vendor/targeted-1.dist-info/RECORD", prelude="")
    for package in (project / "edited", project / "large", lab.path / "vendor/targeted"):
        package.mkdir()
        (package / "__init__.py").write_text(PACKAGE)
        (package / "registry.py").write_text(REGISTRY)
        (package / "plugin.py").write_text("from . import registry\nregistry.PLUGINS.tags.add('p')")
    for index in range(200):
        (project / f"large/part{index}.py").touch()
    source = f"""
    sys.path += ["vendor", {str(project)!r}]
    import edited.plugin, large.plugin, targeted.plugin
    for index in range(200):
        __import__(f"large.part{{index}}")
    edited.configure(2), targeted.configure(3), large.configure(4)

    def objective(trial):
        trial.set_user_attr("seen", [edited.scales(), targeted.scales(), large.scales()])
        return 0
    """
    job = lab.run(source, "--cpu-slots", 1, "--trials", 1, "--start-method", "forkserver")
    assert lab.study().trials[0].user_attrs["seen"] == [[2, 2], [3, 3], [4, 4]]
    assert "Warning" not in job.err
    source = source.replace("return 0", "return edited.registry.GUARDED.level")
    job = lab.run(source, "--cpu-slots", 1, "--trials", 1, "--start-method", "forkserver", status=2)
    assert "`edited.registry.GUARDED` cannot be pickled" in job.err
