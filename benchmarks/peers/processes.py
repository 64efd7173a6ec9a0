"""An object in a process of its own, so that no pool of spinning threads and no allocator is shared."""

from __future__ import annotations

import logging
import multiprocessing
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch
import transformers

from anyshape.settings import thread_count

_context = multiprocessing.get_context("forkserver")
# Imported once for all of the processes. None of these starts a thread.
_context.set_forkserver_preload(["transformers.modeling_utils", "transformers.models.auto.modeling_auto"])


class Failure(Exception):
    pass


class Remote:
    def __init__(self, kind: Callable[..., object], *arguments: Any) -> None:
        self._pipe, theirs = _context.Pipe()
        self._process = _context.Process(target=_serve, args=(theirs, kind, arguments))
        self._process.start()
        theirs.close()

    def __enter__(self) -> Remote:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pipe.close()
        self._process.join(5)
        self._process.kill()

    def ask(self, method: str, *arguments: Any) -> Any:
        try:
            self._pipe.send((method, arguments))
            answer = self._pipe.recv()
        except (EOFError, OSError):
            raise Failure("its process has ended") from None
        if isinstance(answer, Failure):
            raise answer
        return answer


def _serve(pipe: Connection, kind: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(thread_count())
    torch.set_grad_enabled(False)
    served = kind(*arguments)
    while True:
        try:
            method, arguments = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(getattr(served, method)(*arguments))
        except Exception as error:
            traceback.print_exc()
            pipe.send(Failure(f"{type(error).__name__}: {(str(error).strip() or '?').splitlines()[0]}"))
