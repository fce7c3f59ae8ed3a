"""How many planted bugs do the examples of `models()` find? Each search stops at its first find.

python benchmarks/planted_bugs.py [--examples 300] [--seed 0] [--mended] [BUG ...]

Every pass gets the same search: `models()` of all operators, quantized for FoldQDQ. With
`--mended`, each pass is searched without its bugs, and no example may fail.
"""

import argparse
import contextlib
import time
import warnings
from functools import partial

import hypothesis
import torch
from planted import fx_passes, named_passes

from fxmend.passes import FoldQDQ
from fxmend.testing import check_pass, models, record_activity


def search(a_pass, examples, seed):
    """The number of the first example that fails, its message and the example, or None."""
    cases, failures = [], []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=examples,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(models(quantized=isinstance(a_pass, FoldQDQ)))
    def test(case):
        cases.append(case)
        try:
            check_pass(a_pass, *case)
        except AssertionError as error:
            failures.append((len(cases), str(error), case))
            raise

    with contextlib.suppress(AssertionError):
        test()
    return next(iter(failures), None)


def planted():
    """Each bug's name, its pass, and a context in which the pass has the bug."""
    for bug, (a_pass, *edit) in named_passes.BUGS.items():
        yield bug, a_pass(), named_passes.edited(*edit)
    for bug, function in fx_passes.BUGS.items():
        yield bug, partial(function, bug=bug), contextlib.nullcontext()


def mended():
    for a_pass in dict.fromkeys(a_pass for a_pass, *_ in named_passes.BUGS.values()):
        yield a_pass.__name__, a_pass(), contextlib.nullcontext()
    for function in dict.fromkeys(fx_passes.BUGS.values()):
        yield function.__name__, partial(function, bug=None), contextlib.nullcontext()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--examples", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mended", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    finds = []
    for name, a_pass, context in mended() if options.mended else planted():
        if options.names and name not in options.names:
            continue
        start = time.process_time()
        with context, record_activity() as activities:
            finds.append(search(a_pass, options.examples, options.seed))
        number, text, case = finds[-1] or ("none", " ".join(map(str, activities.values())), None)
        if case and not options.mended:
            # An example counts only if the pass is right on it without the bug.
            check_pass(partial(a_pass, bug=None) if isinstance(a_pass, partial) else a_pass, *case)
        shown = text if options.mended else text.partition("\n")[0]
        print(f"{name:36} {number:>4} {time.process_time() - start:4.0f} s  {shown}", flush=True)
    print(f"{sum(map(bool, finds))} of {len(finds)} failed within {options.examples} examples")


if __name__ == "__main__":
    main()
