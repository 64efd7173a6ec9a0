"""A differential fuzzer: random programs, compiled at one shape and run at others, against eager PyTorch.

Each seed is one program. A failure is shrunk and printed as Python.
"""

import argparse
import gc
import logging
import os
import sys
import warnings

import torch
from fuzz import precision
from fuzz.checking import Verdict
from fuzz.sweeping import parse_seeds, sweep


def main():
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    parser.add_argument("seeds", nargs="+", type=parse_seeds, help="each a seed, or a range such as 0:1000")
    parser.add_argument("--whole", action="store_true", help="print failures without shrinking them")
    parser.add_argument("--excused", action="store_true", help="also print what was refused or ran uncompiled")
    parser.add_argument("--precision", action="store_true", help="draw layers for precision= in place of operators")
    options = parser.parse_args()
    os.environ["ANYSHAPE_CACHE_MB"] = "0"
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # Its halves let a NaN reach elements that do not depend on it.
    warnings.simplefilter("ignore")
    logging.getLogger("anyshape").setLevel(logging.ERROR)
    gc.freeze()
    seeds = [seed for seeds in options.seeds for seed in seeds]
    counts = precision.sweep(seeds) if options.precision else sweep(seeds, not options.whole, options.excused)
    sys.exit(any(Verdict(kind).is_failure for kind in counts))


main()
