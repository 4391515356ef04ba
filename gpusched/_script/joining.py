"""Finds a node its own subfolder in a run folder that the nodes of one study share."""

import itertools
import os
import re
import socket
import time

import msgspec

from gpusched._api.folders import whole
from gpusched._model.errors import SetupError
from gpusched._model.settings import StudyFlags
from gpusched._model.text import hide_url_passwords
from gpusched._record.folder import RunFolder, refuse_overwriting
from gpusched._script.command_session import CommandSession
from gpusched._views.console import say

JOB_ID = "job"  # a node's folder that has this file is kept for the batch job that it names
_SECONDS_TO_WRITE = 1.0  # between a node's taking its lock and writing in it


class Identity(msgspec.Struct, frozen=True):
    """What a node writes in its lock."""

    storage: str  # without its password
    study: str
    host: str


def identity_for(flags: StudyFlags) -> Identity | None:
    """None unless the command names a study that other nodes can join."""
    storage, name = flags.storage, flags.study_name
    if not storage or not name or storage.startswith("sqlite"):
        return None
    place = hide_url_passwords(storage) if "://" in storage else os.path.realpath(storage)
    return Identity(place, name, socket.gethostname())


def refuse_sqlite(flags: StudyFlags) -> None:
    if (flags.storage or "").startswith("sqlite"):
        raise SetupError(
            "SQLite cannot serve several nodes: its locks do not hold on network file "
            "systems, so nodes could take the same trial or damage the file. Use PostgreSQL, "
            "or a journal file (--storage study.journal)."
        )


def join(session: CommandSession, root: RunFolder) -> None:
    """Make the session a node of the folder, if its command and the folder allow that."""
    settings, identity = session.settings, identity_for(session.study_flags)
    has_total = settings.total_trials is not None
    if identity and (root.is_shared or root.lock_host() if settings.resume else has_total):
        node = _take_folder(root, identity, settings.resume, settings.rerun_failed)
        if settings.rerun_failed and {*_nodes_with_failures(root)} - {node}:
            say(["This runs one node's failed trials again. Repeat the command for the others'."])
        session.resume_if_begun(node)
    elif has_total and root.is_live():
        refuse_sqlite(session.study_flags)


def occupy(node: RunFolder, identity: Identity, only_if_new: bool = False) -> bool:
    return node.claim_for_process(msgspec.structs.asdict(identity), only_if_new)


def _take_folder(root: RunFolder, own: Identity, resuming: bool, rerun_failed: bool) -> RunFolder:
    """Locks a node's folder. The first node gets the root, and a returning one its old folder."""
    refuse_overwriting(root.path)
    if not root.nodes() and occupy(root, own, only_if_new=True):
        return root
    known = {n: _identity_of(n) for n in root.nodes().values() if not (n.home / JOB_ID).exists()}
    here = [node for node, other in known.items() if other and other.host == own.host]
    if resuming and any(node.is_live() for node in here):
        raise root.in_use()
    if not resuming:
        check_same_study(root, own)
    failed = _nodes_with_failures(root) if rerun_failed else []
    for node in [*(n for n in failed if n in known), *here, *known] if resuming else here:
        if not node.is_live() and occupy(node, own):
            return node
    if list(known) == [root] and not _has_begun(root) and occupy(root, own):
        return root
    check_same_study(root, own)
    host = re.sub(r"[^\w.-]+", "-", own.host).strip(".") or "node"
    names = (host if count == 1 else f"{host}-{count}" for count in itertools.count(1))
    candidates = (RunFolder(root.path, name) for name in names)
    return next(node for node in candidates if occupy(node, own, only_if_new=True))


def _nodes_with_failures(root: RunFolder) -> list[RunFolder]:
    names = {trial.node for group in whole(root).summary().failure_groups() for trial in group}
    return [node for name, node in root.nodes().items() if name in names]


def check_same_study(root: RunFolder, own: Identity) -> None:
    """Refuses a folder whose nodes work on another study, since trial numbers would clash."""
    for node in filter(_has_begun, root.nodes().values()):
        other = _identity_of(node)
        if other is None:
            raise root.in_use() if node.is_live() else root.already_used()
        if (other.storage, other.study) != (own.storage, own.study):
            raise SetupError(
                f"The run folder {root.path} holds the study {other.study} in {other.storage}. "
                "Join it with that --storage and --study-name, or choose another --dir."
            )


def _has_begun(node: RunFolder) -> bool:
    return node.has_log() or node.is_live()


def _identity_of(node: RunFolder) -> Identity | None:
    deadline = time.monotonic() + _SECONDS_TO_WRITE
    while True:
        try:
            return msgspec.json.decode(node.lock.read_bytes(), type=Identity)
        except (OSError, msgspec.DecodeError):
            if node.has_log() or time.monotonic() > deadline:
                return None
        time.sleep(0.02)
