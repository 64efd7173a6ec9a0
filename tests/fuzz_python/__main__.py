"""A differential fuzzer of Python: state, effects, branches, handlers, changes between calls, threads and gradients.

Each seed is one program and its steps. They run eagerly and compiled, and all that can be observed is compared after
every step. A failure is shrunk and printed as Python.
"""

import argparse
import gc
import logging
import os
import sys
import warnings

import torch
from fuzz.sweeping import parse_seeds
from fuzz_python.checking import eager
from fuzz_python.generating import draw_program
from fuzz_python.sweeping import sweep

import anyshape


def main():
    parser = argparse.ArgumentParser("python -m fuzz_python", description=__doc__)
    parser.add_argument("seeds", nargs="+", type=parse_seeds, help="each a seed, or a range such as 0:1000")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes check seeds at once")
    parser.add_argument("--whole", action="store_true", help="print failures without shrinking them")
    parser.add_argument("--show", action="store_true", help="print the programs without running them")
    parser.add_argument("--eager", action="store_true", help="compare eager with itself, to find false alarms")
    options = parser.parse_args()
    seeds = [seed for seeds in options.seeds for seed in seeds]
    if options.show:
        print(*(f"# Seed {seed}\n{draw_program(seed)}\n" for seed in seeds), sep="\n")
        return
    os.environ["ANYSHAPE_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("anyshape").setLevel(logging.ERROR)
    compiler = eager if options.eager else anyshape.compile
    compiler(torch.nn.ReLU())(torch.ones(2))  # The children inherit what this imports.
    gc.freeze()
    sys.exit(sweep(seeds, compiler, options.jobs, not options.whole) > 0)


main()
