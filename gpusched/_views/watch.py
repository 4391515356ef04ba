"""`gpusched status --watch`: the live view, from another terminal."""

import sys
import time

from gpusched._record.folder import RunFolder
from gpusched._views import lines
from gpusched._views.console import say
from gpusched._views.follower import POLL_SECONDS, Follower
from gpusched._views.live import board_on
from gpusched._views.scrolling import PlainLines
from gpusched._views.status import standing_lines, status_lines


def watch_run(folder: RunFolder) -> None:
    """Returns when the run has ended or died."""
    live, follower = folder.is_live(), Follower(folder, forgiving=False)
    run, board = follower.tracker.run, board_on(sys.stdout)
    if live and board and run.calls:
        say(lines.opening(run.calls[-1].started, folder), sys.stdout)
    else:
        say(status_lines(run, folder, live), sys.stdout)
    if not live:
        return
    follower.views = [PlainLines(folder, stream=sys.stdout), *board]
    try:
        while live:
            live = folder.is_live()  # asked first, so that the run's last words are read
            follower.poll()
            time.sleep(POLL_SECONDS if live else 0)
    finally:
        follower.close()
    if not (run.calls and run.calls[-1].ended):
        say(standing_lines(run, folder, live=False), sys.stdout)
