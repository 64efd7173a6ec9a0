"""Runs anyshape on aarch64 under QEMU, on a processor without the dot product instructions and on one with them.

The host, which has PyTorch, writes files and their results in `expected.py`. The emulated Python runs `checks.py`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from expected import write_all

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
_ARMV8 = "fp asimd aes pmull sha1 sha2 crc32 cpuid"
# Each one's part number and features, as Linux lists them.
PROCESSORS = {
    "cortex-a72": ("0xd08", _ARMV8),
    "neoverse-n1": ("0xd0c", f"{_ARMV8} atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"),
}


def emulate(installed, processor, *arguments):
    # LLVM reads this file. QEMU 7 would show it the host's, but looks for every path in its own root first.
    (part, features), cpuinfo = PROCESSORS[processor], installed / "root/proc/cpuinfo"
    cpuinfo.parent.mkdir(exist_ok=True)
    cpuinfo.write_text(f"processor\t: 0\nFeatures\t: {features}\nCPU implementer\t: 0x41\nCPU part\t: {part}\n")
    variables = {
        "QEMU_LD_PREFIX": str(installed / "root"),
        "PYTHONHOME": str(installed / "root/usr"),
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT / "src", ROOT / "tests/backends", installed / "packages"])),
        "LANG": "C.UTF-8",
        "ANYSHAPE_CACHE_MB": "0",
        "ANYSHAPE_NUM_THREADS": "3",
        "OPENBLAS_NUM_THREADS": "1",
    }
    qemu, python = installed / "qemu/usr/bin/qemu-aarch64-static", installed / "root/usr/bin/python3.11"
    command = [qemu, "-cpu", processor, python, "-X", "faulthandler", *arguments]
    return subprocess.run(command, env=variables, check=False).returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("installed", type=Path, help="the folder that install.sh filled")
    parser.add_argument("--processors", nargs="+", choices=PROCESSORS, default=list(PROCESSORS))
    parser.add_argument("--checks", nargs="+", default=[], help="functions of checks.py, in place of all")
    options, failed = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        write_all(Path(folder))
        for processor in options.processors:
            print(processor, flush=True)
            if emulate(options.installed.resolve(), processor, HERE / "checks.py", folder, *options.checks):
                failed.append(processor)
    sys.exit(f"Checks failed on {' and '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
