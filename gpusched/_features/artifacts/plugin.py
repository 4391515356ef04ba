"""Joins a run that has `--artifacts`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpusched._model.settings import Settings
    from gpusched._record.folder import RunFolder
    from gpusched._study.parts import HookMaker, Parts


def connect(settings: "Settings") -> "HookMaker | None":
    """Opens the store, so that one which cannot be used refuses the run."""
    if settings.artifacts is None:
        return None
    from gpusched._features.artifacts.store import Artifacts
    from gpusched._features.artifacts.uploads import Uploads

    store = Artifacts(settings.artifacts)

    def make_uploads(parts: "Parts") -> Uploads:
        def attach(number: int, attrs: dict[str, str]) -> None:
            parts.study_thread.post(lambda: parts.source.attach(number, attrs))

        uploads = Uploads(store, parts.recorder, attach)
        parts.open_packed, parts.on_emptied = store.open_checkpoint, uploads.on_emptied
        return uploads

    return make_uploads


def has_work_left(folder: "RunFolder") -> bool:
    from gpusched._features.artifacts.uploads import UNSENT

    studies = [folder, *folder.later_studies()]
    return any(any(study.path.glob(f"trials/*/{UNSENT}")) for study in studies)
