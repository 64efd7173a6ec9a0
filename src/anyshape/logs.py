"""Chooses what is logged. Each module has its own logger, and a topic is another name for some of them."""

from __future__ import annotations

import logging
import os
import sys
import warnings
from pathlib import Path

from anyshape.errors import SettingError

TOPICS = {
    "shapes": ("jit.frame_state", "capture.violations"),
    "recompiles": ("jit.history",),
    "guards": ("jit.variant",),
    "graph": ("passes",),
    "code": ("backends.cpu", "backends.cuda"),
    "cache": ("backends.llvm.cache",),
    "timing": ("support.timing",),
    "tracebacks": ("jit.function",),
}
_LEVELS = {"+": logging.DEBUG, "-": logging.ERROR}
_root = logging.getLogger("anyshape")
_levels_before: dict[str, int] = {}  # Of the loggers that are selected.


class _Printer(logging.Handler):
    """Prints what was selected, unless the program's own logging already does."""

    def emit(self, record: logging.LogRecord) -> None:
        is_selected = any(f"{record.name}.".startswith(f"{name}.") for name in _levels_before)
        others = (handler for handler in logging.getLogger().handlers if record.levelno >= handler.level)
        if is_selected and not any(getattr(handler, "stream", None) in (sys.stderr, sys.stdout) for handler in others):
            try:
                print(f"[{record.name}] {self.format(record)}", file=sys.stderr)
            except Exception:
                self.handleError(record)


def set_logs(*selections: str | None) -> None:
    """Replaces the selection, as `ANYSHAPE_LOGS` would: `set_logs("recompiles", "+shapes")`. With none, logs are off.

    Each is a topic or a module, or several between commas: `+name` for DEBUG, `name` for INFO and `-name` for ERROR.
    """
    if not all(isinstance(selection, str | None) for selection in selections):
        raise SettingError('set_logs takes text, such as "recompiles,+shapes"')
    levels: dict[str, int] = {}
    for item in filter(None, map(str.strip, ",".join(filter(None, selections)).split(","))):
        name = item[1:].strip() if item[0] in _LEVELS else item
        levels |= dict.fromkeys(_loggers_named(name), _LEVELS.get(item[0], logging.INFO))
    for name, level in _levels_before.items():
        logging.getLogger(name).setLevel(level)
    _levels_before.clear()
    for name, level in levels.items():
        _levels_before[name] = logging.getLogger(name).level
        logging.getLogger(name).setLevel(level)


def _loggers_named(name: str) -> list[str]:
    if name in TOPICS:
        return [f"anyshape.{module}" for module in TOPICS[name]]
    full_name = name if name.partition(".")[0] == "anyshape" else f"anyshape.{name}"
    package = Path(__file__).parent
    paths = (path.relative_to(package.parent).with_suffix("") for path in package.rglob("*.py"))
    if full_name in {".".join(path.parts).removesuffix(".__init__") for path in paths}:
        return [full_name]
    modules = sorted({module for modules in TOPICS.values() for module in modules})
    raise SettingError(
        f"there is no log named {name!r}",
        because=[f"the topics are {', '.join(TOPICS)}", f"the modules that log are {', '.join(modules)}"],
    )


def _start() -> None:
    _root.addHandler(_Printer())  # It also keeps Python's last resort from printing our warnings.
    try:
        set_logs(os.environ.get("ANYSHAPE_LOGS"))
    except SettingError as error:  # A mistake in a log's name should not keep a server from starting.
        warnings.warn(f"ANYSHAPE_LOGS is ignored: {'; '.join([error.cause, *error.because])}", stacklevel=2)


_start()
