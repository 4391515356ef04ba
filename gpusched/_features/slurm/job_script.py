"""The job script: an array in which each job is one node, queued and requeued by itself."""

import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from gpusched._features.slurm import job_files
from gpusched._features.slurm.flags import SlurmFlags
from gpusched._features.slurm.job_files import JobSpec
from gpusched._record.folder import RunFolder

# The script's variables have a prefix, so that they clash with none of the user's.
_BODY = """\
trap '' USR1
# The submitter names a file in the run folder. A node that cannot see it can leave no log.
[ -e "${{1:-/}}" ] || exit {unseen}
# A setup command such as `source activate` would take it for its own argument.
_gs_file=${{1-}} && set --
_gs_node={home}$SLURM_ARRAY_TASK_ID
mkdir -p "$_gs_node" && exec >>"$_gs_node/{log}" 2>&1 || exit {unseen}
rm -f "$_gs_node/{fault}" "$_gs_node/{done}"
echo "${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID" >"$_gs_node/{job}"
_gs_fail() {{
    printf '%s\\n' "$1" | tee "$_gs_node/.{fault}" &&
        mv "$_gs_node/.{fault}" "$_gs_node/{fault}"
    exit 2
}}

_gs_work={work}
cd "$_gs_work" || _gs_fail "The working folder $_gs_work is missing there."
{setup}_gs_python={python}
command -v "$_gs_python" >/dev/null ||
    _gs_fail "The interpreter $_gs_python is missing there. --slurm-python names another."
_gs_why=$("$_gs_python" -c 'import gpusched._cli.main' 2>&1) ||
    _gs_fail "$_gs_python cannot load this version of gpusched there: ${{_gs_why##*$'\\n'}}"
exec "$_gs_python" -m gpusched node ${{_gs_file:+"$_gs_file"}} <<'PLAN'
{spec}
PLAN
"""


def job_script(spec: JobSpec, slurm: SlurmFlags, options: Sequence[Sequence[str]]) -> str:
    lines = [" ".join(map(_for_sbatch, words)) for words in options]
    body = _BODY.format(
        unseen=job_files.FOLDER_UNSEEN,
        home=shlex.quote(str(RunFolder(Path(spec.folder), job_files.node_name("")).home)),
        log=job_files.LOG,
        fault=job_files.FAULT,
        done=job_files.DONE,
        job=job_files.JOB_ID,
        work=shlex.quote(spec.invocation.cwd),
        setup="".join(map(_setup_line, slurm.slurm_setup)),
        python=shlex.quote(slurm.slurm_python or sys.executable),
        spec=job_files.spec_text(spec),
    )
    return "#!/bin/bash\n" + "".join(f"#SBATCH {line}\n" for line in lines) + "\n" + body


def _for_sbatch(word: str) -> str:
    """Quotes a word for an #SBATCH line, where quotes work as in a shell but nothing expands."""
    if re.fullmatch(r"[\w%+,./:=@-]+", word):
        return word
    return '"' + re.sub(r'(["\\])', r"\\\1", word) + '"'


def _setup_line(command: str) -> str:
    fault = shlex.quote(f"The setup command failed there: {command}")
    return f"eval {shlex.quote(command)} || _gs_fail {fault}\n"
