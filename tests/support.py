"""What the tests share."""

import copy
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import fxmend
from cases._model import Model
from fxmend import Target
from fxmend.diagnostics.capabilities import BACKENDS
from fxmend.lowering.backends.backend import LoweringOptions
from fxmend.lowering.compiler.attempt import Attempt
from fxmend.lowering.compiler.stock import stock_outcome
from fxmend.lowering.scenarios.samples import Sample, answers
from fxmend.lowering.worker.host import Host
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.functional import open_draft
from fxmend.passes.graph.isolation import undisturbed
from fxmend.runtime.compare import ratios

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


def first_line(report):
    return str(report).partition("\n")[0]


def db(want, got):
    return min(ratios(tree_leaves(want), tree_leaves(got)))


def on_stock(model, inputs, target):
    with undisturbed():
        return stock_outcome(capture(model, inputs), Target.parse(target))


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
        attempt = Attempt(Target.parse(target), LoweringOptions(stock=True))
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

        shared = self.htp.pop("shared_buffer", False)
        options = utils.generate_htp_compiler_spec(**self.htp)
        return utils.generate_qnn_executorch_compiler_spec(
            QcomChipset[self.soc], options, shared_buffer=shared
        )
