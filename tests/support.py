"""What the tests share."""

import copy
import re
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import fxmend
from cases._model import Model
from fxmend import Effect, Target
from fxmend.diagnostics.capabilities import BACKENDS
from fxmend.lowering.compiler.attempt import Attempt
from fxmend.lowering.scenarios.samples import Sample, answers
from fxmend.lowering.worker.failure import Failure
from fxmend.lowering.worker.host import Host
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.evaluate import Runner
from fxmend.passes.graph.functional import open_draft
from fxmend.passes.graph.isolation import undisturbed
from fxmend.passes.graph.qdq import is_quantized
from fxmend.runtime.compare import ratios
from fxmend.troubleshooting.stock import Outcome

FP16, W8, W16 = "qnn:SM8650:fp16", "qnn:SM8650:8a8w", "qnn:SM8650:16a8w"


def module(function, **parts):
    """A module that calls `function` on its inputs; with parts, on itself and its inputs."""
    return Model(function if parts else lambda _, *inputs: function(*inputs), **parts).eval()


def build(case):
    torch.manual_seed(0)
    model, inputs = case()
    return model.eval(), inputs


def run(model, inputs):
    with torch.no_grad():
        return model(*tree_map_only(torch.Tensor, torch.clone, inputs))


def in_order(lowered, calls, method="forward"):
    """The flat results of each call on one loaded program, as an app gets them."""
    return answers(Host().open(lowered.buffer, 600), list(map(Sample, calls)), method)


def lowered_on(model, samples, target, **options):
    return fxmend.lower(model, samples[0], target, calibration=samples, **options)


def pairs(model, lowered, calls):
    """The model's answers to the calls in order, and the program's."""
    twin = copy.deepcopy(model)
    wants = [run(twin, call) for call in calls]
    gots = Host().run(lowered.buffer, [("forward", call) for call in calls], 600)
    return torch.stack(wants), torch.stack([got[-1] for got in gots])


def code_of(page):
    """The Python blocks of a page of the manual, as one script."""
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def first_line(report):
    return str(report).partition("\n")[0]


def db(want, got):
    return min(ratios(tree_leaves(want), tree_leaves(got)))


def on_stock(model, inputs, target):
    """Say what unmodified ExecuTorch does with a model.

    It is judged by plain SQNR against eager PyTorch, so that fxmend's comparison excuses nothing.
    """
    target, attempt = Target.parse(target), Attempt(Target.parse(target))
    with undisturbed():
        draft = open_draft(capture(model, inputs))
        inputs, is_float = draft.model.inputs, not draft.analysis(is_quantized)
        chain, least = [Runner(draft)(inputs)], 30 if is_float and not target.quantized else 15
        try:
            if target.quantized and is_float:
                chain.append(Runner(draft := attempt.quantize(draft))(inputs))
                if (lost := db(*chain)) < least:
                    return Outcome(Effect.WRONG_RESULT, f"the q/dq graph has {lost} dB")
            result = attempt.lower(draft, [])
            chain += attempt.execute(result.compiled.buffer, draft, [Sample(inputs)])
        except Failure as failure:
            return Outcome(Effect.CRASH, str(failure))
    pairs = list(zip(*chain[-2:], strict=False))
    if db(*chain[-2:]) < least or any(_integers_differ(*pair) for pair in pairs if least == 30):
        return Outcome(Effect.WRONG_RESULT, f"the program has {db(*chain[-2:])} dB")
    left = [each.op for each in result.survey.cpu_operators if target.capabilities.delegates]
    return Outcome(Effect.CPU_FALLBACK if left else None, ", ".join(left))


def _integers_differ(want, got):
    return torch.is_tensor(want) and not want.is_floating_point() and not torch.equal(want, got)


def target_of(rule):
    backend = (rule.scope.backends or ("qnn",))[0]
    precision = next(filter(rule.scope.admits, BACKENDS[backend].precisions)).name
    soc = "SM8650" if backend == "qnn" else None
    return Target.parse(
        rule.witness.target or Target(backend=backend, soc=soc, precision=precision)
    )


def operators(program):
    return [str(node.target) for node in program.graph.nodes if node.op == "call_function"]


def codes(report):
    return {finding.code for finding in report.findings}


def quantized_by_stock(model, inputs, target):
    with undisturbed():
        attempt = Attempt(Target.parse(target))
        return attempt.quantize(open_draft(capture(model, inputs))).finish()


@dataclass
class Specs:
    """A job that makes compiler specs, since only a worker can import the QNN backend."""

    soc: str
    htp: dict
    stage = "lower"

    def run(self):
        from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
        from executorch.backends.qualcomm.utils import utils

        others = {key: self.htp.pop(key, False) for key in ("shared_buffer", "debug")}
        options = utils.generate_htp_compiler_spec(**self.htp)
        return utils.generate_qnn_executorch_compiler_spec(QcomChipset[self.soc], options, **others)
