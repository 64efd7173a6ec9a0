import os
import subprocess
import sys
import textwrap

import pytest

from anyshape.backends.cpu.target import runnable_targets


@pytest.fixture(params=list(runnable_targets()))
def target(request, monkeypatch):
    """Whatever the test compiles, here or in a subprocess, is for each target that this processor runs."""
    monkeypatch.setenv("ANYSHAPE_CPU_TARGET", request.param)
    return runnable_targets()[request.param]


@pytest.fixture
def run_python():
    """Runs source text or a file in a new interpreter, which must end cleanly. Gives what it printed."""

    def run(script, *arguments, threads=None):
        environment = {**os.environ, "ANYSHAPE_NUM_THREADS": str(threads or ""), "OPENBLAS_NUM_THREADS": "1"}
        source = ["-c", textwrap.dedent(script)] if isinstance(script, str) else [script]
        command = [sys.executable, "-X", "faulthandler", *source, *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
        assert done.returncode == 0, f"status {done.returncode}\n{done.stdout[-1000:]}\n{done.stderr[-4000:]}"
        return done.stdout.strip()

    return run
