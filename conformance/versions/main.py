"""Runs the documented commands and the examples with the lowest and the newest versions that pyproject.toml declares.

Each end of the ranges has two environments. One has every extra. The other has no PyTorch, whose own requirements would
hide our floors and hold Triton back, and it reads the files that the first wrote. Environments are kept between runs.
"""

import argparse
import ast
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
RESOLUTIONS = {"lowest": "lowest-direct", "newest": "highest"}
NEEDS_THE_EXTRA = re.compile(r"^error: .* needs torch", re.MULTILINE)
_USAGE_ERROR = 2


class Environment:
    def __init__(self, folder, resolution, has_torch):
        self.folder, self.resolution, self.has_torch = folder, resolution, has_torch
        self.variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.variables |= {"PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}
        self.variables.pop("PYTHONDONTWRITEBYTECODE", None)
        self.failures = []

    def install(self):
        """Returns the versions of the packages that we declare."""

        def uv(*words, python=self.folder):
            command = [sys.executable, "-m", "uv", "--quiet", *words, "--python", python]
            subprocess.run(command, cwd=ROOT, env=self.variables, stdout=subprocess.DEVNULL, check=True)

        if not self.folder.exists():
            uv("venv", self.folder, python=sys.executable)
        extras = [name for name, needs in EXTRAS.items() if self.has_torch or "torch" not in " ".join(needs)]
        (pins := self.folder / "pins.txt").unlink(missing_ok=True)  # uv would prefer the versions that it holds.
        options = [f"--resolution={self.resolution}", f"--output-file={pins}", *(f"--extra={name}" for name in extras)]
        uv("pip", "compile", "pyproject.toml", *options)
        uv("pip", "sync", pins)
        uv("pip", "install", "--no-deps", "--editable", ".")
        declared = {_name_of(need) for needs in (PROJECT["dependencies"], *EXTRAS.values()) for need in needs}
        return [pin for pin in re.findall(r"^\S+==\S+", pins.read_text(), re.MULTILINE) if _name_of(pin) in declared]

    def output_of(self, source):
        return subprocess.check_output([self.folder / "bin/python", "-c", source], env=self.variables, text=True)

    def lacks(self, modules):
        source = f"from importlib.util import find_spec; print(*(x for x in {sorted(modules)} if not find_spec(x)))"
        return self.output_of(source).split()

    def run(self, line, folder, status=0):
        if (script := re.match(r"python (\S+\.py)", line)) and (missing := self.lacks(_imports_of(ROOT / script[1]))):
            print(f"  skipped {line} (it needs {', '.join(missing)})")
            return
        start = time.monotonic()
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(line, shell=True, cwd=folder, env=self.variables, text=True, check=False, **pipes)
        if done.returncode and not self.has_torch and NEEDS_THE_EXTRA.search(done.stdout):
            print(f"  refused {line} (it needs torch, and says so)")
        elif done.returncode != status or re.search("anyshape (runs|supports|cannot find)", done.stdout):
            print(f"  FAILED  {line}\n{done.stdout[-3000:]}")
            self.failures.append(line)
        else:
            print(f"  ok      {line} ({time.monotonic() - start:.0f} s)")


def _name_of(requirement):
    return re.match(r"[\w.-]+", requirement)[0].replace("_", "-").lower()


def _imports_of(script):
    nodes = list(ast.walk(ast.parse(script.read_text())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    siblings = {path.stem for folder in (script.parent, ROOT / "tests") for path in folder.iterdir()}
    return {name.partition(".")[0] for name in names} - siblings


def documented_lines():
    """Yields the commands in the docs' shell blocks, and those in the examples' docstrings."""
    for page in ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")):
        for block in re.findall(r"^```sh\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL):
            yield from re.findall(r"^((?:anyshape |python -c ).*?)(?:\s+# .*)?$", block, re.MULTILINE)
    for example in sorted(ROOT.glob("examples/*.py")):
        text = ast.get_docstring(ast.parse(example.read_text(encoding="utf-8"))) or ""
        lines = re.findall(r"^\s*((?:anyshape |python examples/).*?)(?: \[--.*])?$", text, re.MULTILINE)
        assert any(example.name in line for line in lines), f"the docstring of {example.name} must say how to run it"
        yield from lines


def check(environment, folder):
    listing = "import typer.main, anyshape.cli.main as m; print(*typer.main.get_command(m.app).commands)"
    commands, lines = environment.output_of(listing).split(), list(dict.fromkeys(documented_lines()))
    undocumented = set(commands) - {line.split()[1] for line in lines if line.startswith("anyshape ")}
    assert not undocumented, f"no shell block of the docs shows {undocumented}"
    helps = [f"anyshape {words}" for words in ("--version", "--help", *(f"{command} --help" for command in commands))]
    for line in *helps, *lines, "python conformance/versions/gpu_kernels.py":
        environment.run(line, folder)
    for mistake in "anyshape inspect", "anyshape export model", "anyshape bench model --rounds 0", "anyshape nothing":
        environment.run(mistake, folder, _USAGE_ERROR)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the environments are kept")
    parser.add_argument("--ends", nargs="+", choices=RESOLUTIONS, default=list(RESOLUTIONS))
    options, failures = parser.parse_args(), []
    for end in options.ends:
        with tempfile.TemporaryDirectory() as name:
            for part in "examples", "conformance":
                Path(name, part).symlink_to(ROOT / part)
            for has_torch in True, False:
                label = end if has_torch else f"{end}-without-torch"
                environment = Environment(options.folder.resolve() / label, RESOLUTIONS[end], has_torch)
                print(f"{label}: {' '.join(environment.install())}")
                environment.variables |= {"ANYSHAPE_CACHE_DIR": f"{name}/cache", "TRITON_CACHE_DIR": f"{name}/triton"}
                shutil.rmtree(f"{name}/cache", ignore_errors=True)
                check(environment, name)
                failures += [f"{label}: {line}" for line in environment.failures]
    sys.exit("\n".join(["These failed:", *failures]) if failures else 0)


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    main()
