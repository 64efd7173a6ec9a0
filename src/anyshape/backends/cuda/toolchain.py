"""Triton source to machine code. Triton is imported only when the disk cache lacks a kernel."""

from __future__ import annotations

import hashlib
import importlib.metadata
import linecache
import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

from anyshape import settings
from anyshape.backends.cuda.routines import Source, Target
from anyshape.backends.cuda.writer import INDEX
from anyshape.backends.llvm import cache as disk_cache
from anyshape.errors import DeviceError, UnsupportedError
from anyshape.system.versions import release_of, relying_on

_MOST_THREADS = 16
_OLDEST_CUDA, _TRITON_FOR_OLDEST_CUDA = 12, "3.6"


class Binary(NamedTuple):
    code: bytes
    threads: int
    shared_bytes: int


@cache
def triton_version() -> str:
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        raise UnsupportedError("code for a GPU needs Triton", fix="pip install 'anyshape[cuda]'") from None


def with_indices(source: Source, bits: int) -> Source:
    return source._replace(text=source.text.replace(INDEX, f"tl.int{bits}"))


def assembler_release(architecture: int) -> str:
    """Returns the release of CUDA, such as "12.8", whose ptxas Triton uses for an architecture."""
    with relying_on("triton", triton_version()):
        from triton.backends.nvidia.compiler import get_ptxas
    return get_ptxas(architecture).version


def require_driver_for_assembler(target: Target, driver_version: int) -> None:
    """A driver loads the code of any assembler up to the end of its own major release."""
    (major, minor), assembler = divmod(driver_version // 10, 100), assembler_release(target.architecture)
    if (needed := release_of(assembler)[0]) > major:
        fix = f"install a driver for CUDA {needed} or later"
        if major >= _OLDEST_CUDA:
            fix += f", or `pip install 'triton=={_TRITON_FOR_OLDEST_CUDA}.*'`, which assembles with CUDA {_OLDEST_CUDA}"
        raise DeviceError(
            f"the NVIDIA driver is for CUDA {major}.{minor}, and cannot load code from CUDA {assembler}",
            because=[f"Triton {triton_version()} assembles for sm_{target.architecture} with that release"],
            fix=fix,
        )


def binaries_of(sources: Sequence[Source], target: Target, driver_version: int) -> list[Binary]:
    """Compiles the sources that the disk cache lacks, in threads, since most of a compilation runs without the GIL."""
    # Machines may share a cache, and an entry is known to suit only the kind of driver that it was checked against.
    tools = f"triton {triton_version()} for CUDA {driver_version // 1000}"
    keys = [disk_cache.key_of(tools, repr(target), repr(source)) for source in sources]
    found = {at: Binary(*stored) for at, key in enumerate(keys) if (stored := disk_cache.get_record(key))}
    if missing := [at for at in range(len(sources)) if at not in found]:
        require_driver_for_assembler(target, driver_version)
        functions = {at: function_of(sources[at]) for at in missing}
        # Triton swaps the filters of warnings as it parses, and threads would put back each other's.
        with warnings.catch_warnings(), ThreadPoolExecutor(min(settings.thread_count(), _MOST_THREADS)) as pool:
            compiled = pool.map(lambda at: compile_function(functions[at], sources[at], target), missing)
            for at, binary in zip(missing, compiled, strict=True):
                disk_cache.put_record(keys[at], found.setdefault(at, binary))
    return [found[at] for at in range(len(sources))]


def function_of(source: Source) -> Any:
    """Executes a source, which holds only our own words and numbers. Triton reads it back through `linecache`."""
    name = f"{os.sep}anyshape-{hashlib.blake2b(source.text.encode(), digest_size=8).hexdigest()}.py"
    linecache.cache[name] = (len(source.text), None, source.text.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": "anyshape_kernels"}
    exec(compile(source.text, name, "exec"), namespace)
    return namespace[source.name]


def compile_function(function: Any, source: Source, target: Target) -> Binary:
    import triton
    from triton.backends.compiler import GPUTarget

    aligned = {(at,): [["tt.divisibility", 16]] for at, kind in enumerate(source.types) if kind.startswith("*")}
    parsed = triton.compiler.ASTSource(function, dict(zip(function.arg_names, source.types, strict=True)), {}, aligned)
    # Nothing is contracted or flushed to zero, so that results round as they do on a CPU.
    options: dict[str, Any] = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
    options |= {"num_warps": source.warps, "maxnreg": source.registers}
    for stages in range(source.stages, 0, -1):  # Only Triton knows how much shared memory a pipeline takes.
        kernel = triton.compile(parsed, GPUTarget("cuda", target.architecture, 32), options | {"num_stages": stages})
        if kernel.metadata.shared <= target.shared_bytes:
            return Binary(kernel.asm["cubin"], 32 * kernel.metadata.num_warps, kernel.metadata.shared)
    raise UnsupportedError(f"a {source.name} kernel needs more shared memory than this GPU has")
