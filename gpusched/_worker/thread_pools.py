"""Divides the CPUs between trials. Whatever the user has set wins."""

import os
import sys

import psutil
import threadpoolctl

from gpusched._worker.procfs import cpu_quotas

_OPENMP = "OMP_NUM_THREADS"
_BLAS = {"openblas": "OPENBLAS_NUM_THREADS", "mkl": "MKL_NUM_THREADS"}
_OTHERS = ("NUMEXPR_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")
_BLAS_BUILD_LIMIT = 64


def usable_cpus(allocated: int | None) -> int:
    """`allocated` is what a batch job was given, if there is one."""
    limits = [len(os.sched_getaffinity(0)), allocated, *cpu_quotas()]
    return min(filter(None, limits))


def default_pool_sizes() -> set[int | None]:
    """A pool of one of these sizes is taken to be as its library made it."""
    cores = psutil.cpu_count(logical=False), os.cpu_count(), len(os.sched_getaffinity(0))
    return {*cores, _BLAS_BUILD_LIMIT}


class ThreadLimit:
    """Limits libraries' thread pools. Make it before any limit is set, to learn the user's."""

    def __init__(self) -> None:
        self._users = {name for name in (_OPENMP, *_BLAS.values(), *_OTHERS) if name in os.environ}
        self._untouched = default_pool_sizes()
        self._applied: tuple[int, int] | None = None

    def set_variables(self, threads: int) -> None:
        """Sets the limit for the libraries that have yet to load."""
        # The BLAS libraries fall back on OpenMP's variable, so a user's value must reach them.
        ours = _OTHERS if _OPENMP in self._users else (_OPENMP, *_BLAS.values(), *_OTHERS)
        os.environ.update({name: str(threads) for name in ours if name not in self._users})

    def apply(self, threads: int) -> None:
        if self._applied == (threads, len(sys.modules)):
            return
        self.set_variables(threads)
        if _OPENMP not in self._users:
            self._resize_loaded_pools(threads)
        self._untouched.add(threads)
        self._applied = threads, len(sys.modules)

    def _resize_loaded_pools(self, threads: int) -> None:
        torch = sys.modules.get("torch")
        torch_threads = torch.get_num_threads() if torch else None
        for pool in threadpoolctl.ThreadpoolController().lib_controllers:
            users = _BLAS.get(pool.internal_api) in self._users
            if not users and pool.num_threads in self._untouched - {threads}:
                pool.set_num_threads(threads)
        if torch and torch_threads in self._untouched and _BLAS["mkl"] not in self._users:
            torch.set_num_threads(threads)
