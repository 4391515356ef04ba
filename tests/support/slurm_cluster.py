"""A private Slurm cluster of two nodes, in a network namespace that has only loopback addresses."""

import os
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path

from lab import wait_for

NODES = ("alpha", "beta")
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip")

_CONFIGURATION = """\
ClusterName=test
SlurmctldHost=head(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=alpha NodeAddr=127.0.0.1 Port=7001 CPUs=2 Gres=gpu:2
NodeName=beta NodeAddr=127.0.0.1 Port=7002 CPUs=2 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES
PartitionName=cancelling Nodes=ALL PreemptMode=CANCEL
PartitionName=graceful Nodes=ALL PreemptMode=CANCEL GraceTime=3600
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""

# Slurm resolves names only where some device other than `lo` has an address.
_NETWORK = """\
mount --bind hosts /etc/hosts && hostname head && ip link set lo up &&
ip link add name left type veth peer name right && ip address add 127.1.0.1/32 dev left &&
touch ready && exec sleep infinity"""
_NODE = 'hostname "$0" && mount -t tmpfs none unshared && exec slurmd -D -N "$0"'


def why_unavailable():
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=_PATH)]:
        return f"needs Slurm and its helpers; missing: {', '.join(missing)}"
    tried = subprocess.run(["unshare", "--net", "--uts", "--mount", "true"], capture_output=True)
    return "needs root's right to make namespaces" if tried.returncode else None


class Slurm:
    """Each node has its own host name, and its own empty view of the folder `unshared`."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-"))
        self.unshared = self.folder / "unshared"
        self.env = {"SLURM_CONF": str(self.folder / "slurm.conf"), "PATH": _PATH}
        self._daemons = []

    def start(self):
        folder = self.folder
        self._write_files()
        holder = self._daemon("unshare", "--net", "--uts", "--mount", "sh", "-c", _NETWORK)
        self._wait_until((folder / "ready").exists)
        self._enter = ["nsenter", f"--target={holder.pid}", "--net", "--uts", "--mount"]
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        socket = folder / "munge.socket"
        self._daemon(*self.inside(folder), "munged", "-F", "-f", f"--socket={socket}", *files)
        self._wait_until(socket.exists)
        self._daemon(*self.inside(folder), "slurmctld", "-D")
        for node in NODES:
            self._daemon(
                *self.inside(folder), "unshare", "--uts", "--mount", "sh", "-c", _NODE, node
            )
        self._wait_until(self.is_idle)

    def _write_files(self):
        folder = self.folder
        folder.chmod(0o755)
        self.unshared.mkdir()
        (folder / "hosts").write_text(f"127.0.0.1 localhost head {' '.join(NODES)}\n")
        (folder / "munge.key").write_bytes(os.urandom(64))
        (folder / "slurm.conf").write_text(_CONFIGURATION.format(folder=folder))
        for number in range(2):
            os.mknod(folder / f"gpu{number}", stat.S_IFCHR | 0o600, os.makedev(1, 3 + 2 * number))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")

    def _daemon(self, *command):
        with (self.folder / "daemons.log").open("a") as log:
            env = os.environ | self.env
            self._daemons.append(
                subprocess.Popen(command, cwd=self.folder, env=env, stdout=log, stderr=log)
            )
        return self._daemons[-1]

    def _wait_until(self, condition):
        def holds():
            ended = [daemon.args for daemon in self._daemons if daemon.poll() is not None]
            assert not ended, f"{ended}\n{(self.folder / 'daemons.log').read_text()}"
            return condition()

        wait_for(holds)

    def inside(self, cwd):
        """What goes before a command, to run it on the head node."""
        return [*self._enter, "env", f"--chdir={cwd}"]

    def run(self, *command):
        command, env = [*self.inside(self.folder), *map(str, command)], os.environ | self.env
        return subprocess.run(command, env=env, capture_output=True, text=True).stdout.strip()

    def jobs(self):
        return self.run("squeue", "--noheader", "--array", "--format=%i").split()

    def is_idle(self):
        return self.run("sinfo", "--noheader", "--partition=main", "--format=%t %D") == "idle 2"

    def cancel_all(self):
        self.run("scancel", "--user=root")
        wait_for(lambda: not self.jobs())

    def close(self):
        for daemon in reversed(self._daemons):
            daemon.terminate()
            daemon.wait()
        shutil.rmtree(self.folder)
