"""From a command with --slurm-nodes to the jobs that run it."""

import os
import shlex
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gpusched._api.folders import whole
from gpusched._features.slurm import client, job_files
from gpusched._features.slurm.flags import SLURM_OPTIONS, parse_slurm_flags
from gpusched._features.slurm.job_nodes import JobStates
from gpusched._features.slurm.job_script import job_script
from gpusched._features.slurm.sbatch_options import (
    GPU_OPTIONS,
    options_from_variables,
    resources,
    sbatch_options,
    warning_seconds,
    without_clashing_variables,
)
from gpusched._model import features
from gpusched._model.assignment import MASK
from gpusched._model.errors import SetupError
from gpusched._model.events import Invocation
from gpusched._model.settings import BUDGET, RUN_OPTIONS, STORAGE_VARIABLE, parse_settings
from gpusched._model.text import Secrets, hide_url_passwords, known_secrets, lacks_password
from gpusched._model.units import counted
from gpusched._record.folder import (
    NODES,
    SECRETS,
    RunFolder,
    ignore_for_git,
    new_folder,
    refuse_overwriting,
    unmade_folder,
)
from gpusched._record.stored_secrets import store_secrets
from gpusched._script.command_session import CommandSession
from gpusched._script.joining import check_same_study, identity_for, refuse_sqlite
from gpusched._script.moved_project import as_submitted_here
from gpusched._script.program import check_program
from gpusched._script.resume import recorded_invocation, with_secrets
from gpusched._views.console import say
from gpusched._views.lines import show_path
from gpusched._views.nodes import watch_nodes

# They describe the submitter's machine or allocation, and Slurm does not set each anew.
_NOT_FOR_JOBS = (
    *(MASK, "SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_CPUS_PER_TASK"),
    "SLURM_RESTART_COUNT",
)
_THIS_TIME_ONLY = ("slurm_print", "slurm_detach")


def submit_and_follow(typed: Invocation, extra_flags: dict[str, Any]) -> int:
    """Returns the command's exit status."""
    resumed = RunFolder(extra_flags["run_dir"]) if extra_flags.get("resume") else None
    submission = _Submission(typed, resumed, bool(extra_flags.get("rerun_failed")))
    if submission.slurm.slurm_print:
        sys.stdout.buffer.write(os.fsencode(submission.script()))
        return 0
    folder = submission.submit()
    how_to_follow = f"To follow them: gpusched status --watch {shlex.quote(show_path(folder.path))}"
    if submission.slurm.slurm_detach:
        say([how_to_follow])
        return 0
    say(["  Ctrl-C leaves the jobs running."])
    try:
        return watch_nodes(JobStates(folder), sys.stderr, submission.settings)
    except KeyboardInterrupt:
        say([f"The jobs go on. {how_to_follow}"])
        return 128 + signal.SIGINT


class _Submission:
    """Making one checks all that can be checked here, and changes nothing."""

    def __init__(self, typed: Invocation, resumed: RunFolder | None, rerun_failed: bool) -> None:
        self._slurm_flags = {k: v for k, v in typed.flags.items() if k in SLURM_OPTIONS}
        self.slurm = parse_slurm_flags(self._slurm_flags)
        if implied := options_from_variables(self.slurm, typed.flags, os.environ):
            self._slurm_flags["sbatch"] = [shlex.join(implied), *typed.flags.get("sbatch", ())]
            self.slurm = parse_slurm_flags(self._slurm_flags)
        self._resumed, self._rerun_failed = resumed, rerun_failed
        self._notes: list[str] = []
        self._warnings: list[str] = []
        self._flags = {k: v for k, v in typed.flags.items() if k not in SLURM_OPTIONS}
        asked = self._flags.pop("run_dir", None)
        self._typed = replace(typed, flags=self._flags)
        self._choose_devices()
        self._session = CommandSession(self._typed, self._flags)
        self.settings = self._session.settings
        self._check()
        self._folder = resumed or (None if asked is None else _named_folder(asked))

    def _choose_devices(self) -> None:
        """Names the devices in the flags, so that a node without a driver cannot use its CPUs."""
        if self._flags.keys().isdisjoint(("gpus", "cpu_slots")):
            self._flags["gpus"] = "all" if self.slurm.has_option(GPU_OPTIONS) else "1"
            if self._flags["gpus"] == "1":
                self._notes.append("Each node gets 1 GPU. --gpus N or --cpu-slots N changes that.")

    def _check(self) -> None:
        if isinstance(self.settings.gpus, tuple):
            raise SetupError("Slurm chooses the GPUs. Give --gpus a count for each node.")
        self._resources = " ".join(resources(self.slurm, self.settings))
        refuse_sqlite(self._session.study_flags)
        if self._typed.command == "run":
            check_program(self._typed)
        elif not self.slurm.slurm_setup:  # which may be what provides the command
            features.call_all("cli", "check_command", self._typed, self._session)
        for name, value in self._slurm_flags.items():
            self._secrets().add_command(value if isinstance(value, list) else [str(value)])
            if self._secrets().hide(value) != value:
                raise SetupError(
                    f"{SLURM_OPTIONS[name].flag} holds a secret, which would stand in the job "
                    "script. Export it as a variable instead: the jobs get this environment."
                )

    def _environment(self) -> dict[str, str]:
        """Returns the jobs' environment, which is the only way that passwords reach the nodes."""
        environment = {k: v for k, v in os.environ.items() if k not in _NOT_FOR_JOBS}
        if storage := self._flags.get("storage"):
            environment[STORAGE_VARIABLE] = storage
        words = [*self._typed.args, *map(str, self._flags.values())]
        for number, word in enumerate(word for word in words if hide_url_passwords(word) != word):
            environment[f"GPUSCHED_URL_{number}"] = word
        return environment

    def _secrets(self) -> Secrets:
        (secrets := known_secrets()).add_variables(self._environment())
        return secrets

    def script(self) -> str:
        folder = self._folder or unmade_folder(self._session.name(""), Path.cwd())
        spec = self._spec(folder, create=False)
        if lacks_password(spec.invocation.flags["storage"]):
            self._notes.append(f"Set {STORAGE_VARIABLE} to the storage's URL before you submit it.")
        for name in known_secrets().typed:
            self._notes.append(f"Export the command's secret as {name} before you submit it.")
        if names := ", ".join(sorted(name for name in os.environ if name.startswith("SBATCH_"))):
            self._notes.append(f"Unset {names} before you submit it: variables beat #SBATCH lines.")
        say(self._notes)
        indices = range(self.slurm.slurm_nodes)
        options = sbatch_options(folder.path, self.slurm, self.settings, indices)
        return job_script(spec, self.slurm, options)

    def submit(self) -> RunFolder:
        client.require("sbatch")
        folder = self._folder or new_folder(self._session.name(""), Path.cwd())
        indices = self._nodes_to_submit(folder)
        names = NODES, job_files.SCRIPT, folder.journal.name, SECRETS, ".gitignore"
        ours = [folder.path / name for name in names]
        new = [path for path in ours if not os.path.lexists(path)]
        try:
            array = self._submit(folder, indices)
        except (SetupError, OSError) as error:
            _remove_made(new, folder)
            if isinstance(error, OSError):
                fault = f"The run folder {folder.path} cannot be written: {error.strerror}."
                raise SetupError(fault) from None
            raise
        for index in indices:
            node = RunFolder(folder.path, job_files.node_name(index))
            if not job_files.read_note(node, job_files.JOB_ID).startswith(f"{array}_"):
                job_files.write_whole(node.home / job_files.JOB_ID, f"{array}_{index}\n")
        say(
            [
                f"gpusched: submitted Slurm job {array}: {counted(len(indices), 'node')}"
                + (self._resources and f", each with {self._resources}"),
                *(f"  {note}" for note in self._notes),
                f"  Run folder: {show_path(folder.path)}",
                f"  To stop it: scancel {array}",
            ]
        )
        return whole(folder)

    def _submit(self, folder: RunFolder, indices: list[int]) -> str:
        for index in indices:
            home = RunFolder(folder.path, job_files.node_name(index)).home
            home.mkdir(parents=True, exist_ok=True)
            for note in (job_files.FAULT, job_files.DONE):
                (home / note).unlink(missing_ok=True)
        spec = self._spec(folder, create=True)
        ignore_for_git(folder.path)
        store_secrets(folder.path)
        script = folder.path / job_files.SCRIPT
        options = sbatch_options(folder.path, self.slurm, self.settings, indices)
        job_files.write_whole(script, job_script(spec, self.slurm, options))
        words = [word for line in options for word in line]
        environment = without_clashing_variables(self._environment())
        try:
            warning = warning_seconds(self.settings)
            array = client.submit(script, words, indices[0], environment, warning)
        except SetupError as error:
            asked = f"\nEach job asks for {self._resources}, unless --sbatch says otherwise."
            raise SetupError(
                f"Slurm did not take the jobs.\n{error}{self._resources and asked}"
            ) from None
        job_files.write_whole(folder.path / job_files.SPEC, job_files.spec_text(spec))
        return array

    def _nodes_to_submit(self, folder: RunFolder) -> list[int]:
        """A resume leaves the nodes that are running or queued as they are."""
        jobs = client.jobs_of(folder)
        if unknown := next((job for job in jobs.values() if job.state == "UNKNOWN"), None):
            raise SetupError(f"Slurm does not say whether the run's jobs go on: {unknown.reason}")
        busy = {name for name, job in jobs.items() if not job.is_over}
        busy |= {name for name, node in folder.nodes().items() if not jobs and node.is_live()}
        indices = [n for n in range(self.slurm.slurm_nodes) if job_files.node_name(n) not in busy]
        if not indices:
            raise SetupError(
                f"All nodes of {folder.path} are running or queued. --slurm-nodes adds more."
            )
        return indices

    def _spec(self, folder: RunFolder, create: bool) -> job_files.JobSpec:
        self._choose_study(folder)
        session = CommandSession(self._typed, self._flags)
        identity = identity_for(session.study_flags)
        assert identity
        check_same_study(folder, identity)
        earlier = job_files.read_spec(folder) if self._resumed else None
        before = self._count_trials(create)
        before = earlier.trials_before if earlier else before
        self._note_budget(before)
        hide = self._secrets().hide_in_data
        return job_files.JobSpec(
            replace(self._typed, args=hide(self._typed.args), flags=hide(self._flags)),
            str(folder.path),
            {k: v for k, v in self._slurm_flags.items() if k not in _THIS_TIME_ONLY},
            job_files.own_version(),
            job_files.study_files(self._typed),
            before,
            self._rerun_failed,
            hide(tuple(self._warnings)),
            job_files.edited_files(folder),
        )

    def _choose_study(self, folder: RunFolder) -> None:
        """Names a storage and a study in the flags, so that every node opens the same one."""
        flags, is_chosen = self._flags, {"storage", "study_name"} <= self._flags.keys()
        storage = flags.setdefault("storage", str(folder.journal))
        flags["storage"] = storage if "://" in storage else os.path.abspath(storage)
        flags.setdefault("study_name", folder.path.name)
        if not is_chosen:
            where = hide_url_passwords(storage) if "://" in storage else show_path(Path(storage))
            self._notes.append(
                f"The study is {flags['study_name']} in {where}, whatever the script says. "
                "--study-name and --storage choose it."
            )

    def _count_trials(self, create: bool) -> int:
        """Counts the study's trials so far. This also makes a journal, or a database's tables."""
        storage, name = self._flags["storage"], self._flags["study_name"]
        is_journal, has_total = "://" not in storage, self.settings.total_trials is not None
        if not create and (has_total or (is_journal and not os.path.exists(storage))):
            return 0
        from gpusched._study.storage.opening import trials_counted_in

        try:
            return trials_counted_in(storage, name)
        except SetupError as error:
            if is_journal or not (has_total or self._resumed):
                hint = "" if is_journal else "\nIf only the nodes reach it, give --total-trials."
                raise SetupError(f"{error}{hint}") from None
            self._warnings.append(f"the nodes may fail, as this machine did. {error}")
            self._notes.append(f"Warning: {self._warnings[-1]}")
            return 0

    def _note_budget(self, before: int) -> None:
        if self.settings.total_trials is None:
            count = self.settings.n_trials
            budget = "The number of trials" if count is None else f"--trials {count}"
            besides = f", besides the study's {before} earlier ones" if before else ""
            self._notes.append(f"{budget} is for all nodes together{besides}.")


def _named_folder(path: Any) -> RunFolder:
    folder = RunFolder(parse_settings({}, {"run_dir": path}).run_dir or Path(path))
    if folder.has_live_node():
        raise folder.in_use()
    if folder.events.exists() or folder.is_shared:
        raise folder.already_used()
    refuse_overwriting(folder.path, job_files.SCRIPT, job_files.SPEC)
    return folder


def _remove_made(made: list[Path], folder: RunFolder) -> None:
    """Removes what a refused submission has written."""
    for path in made:
        with suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    folder.remove_if_unused()


def to_resubmit(root: RunFolder, new_flags: dict[str, Any], more: dict[str, Any]) -> Invocation:
    """For `resume`: a run that was submitted to Slurm is submitted again."""
    if spec := job_files.read_spec(root):
        typed = replace(spec.invocation, flags=spec.invocation.flags | spec.slurm_flags)
        flags = (typed := as_submitted_here(root, typed, spec.folder)).flags
        for name in new_flags.keys() & {"sbatch"}:  # where two disagree, sbatch takes the later
            new_flags = new_flags | {name: [*flags.get(name, ()), *new_flags[name]]}
        new_flags = new_flags | _raised(flags, more)
        return with_secrets(typed, new_flags)
    if "slurm_nodes" not in new_flags:
        return recorded_invocation(root, new_flags, writes_files=True)
    if not (root.is_shared or root.lock_host()):
        raise SetupError(
            f"{root.path} holds a run of one machine, which cannot be resumed with --slurm-nodes. "
            "If its study has a --storage, submit a new run with that and its --study-name."
        )
    typed = recorded_invocation(root, new_flags, writes_files=True)
    return replace(typed, flags=typed.flags | _raised(typed.flags, more))


def _raised(flags: dict[str, Any], more: dict[str, Any]) -> dict[str, str]:
    """Adds each `+N` to its flag, since jobs take their budget from the flags alone."""
    settings = parse_settings({}, {name: flags[name] for name in BUDGET if name in flags})
    count = "n_trials" if settings.total_trials is None else "total_trials"
    raised = {}
    for name, added in more.items():
        limit = name if name == "timeout" else count
        if (before := getattr(settings, limit)) is None:
            raise SetupError(
                f"The run was submitted without {RUN_OPTIONS[name].flag}, so there is nothing to "
                "add to. Give the whole budget, without the +."
            )
        raised[limit] = str(before + added)
    return raised
