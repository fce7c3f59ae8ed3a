"""Seeded search finds realistic bugs in passes, and has nothing against the mended passes."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fxmend import Effect, Rule, Violation
from fxmend.testing import check_pass, seeded_models

aten = torch.ops.aten


def nodes(module, target):
    return module.graph.find_nodes(op="call_function", target=target)


def argument(node, place, default):
    return node.args[place] if len(node.args) > place else default


def insert(node, target, *args):
    """A new node before `node`, with true metadata and the same source line."""
    with node.graph.inserting_before(node):
        new = node.graph.call_function(target, args)
    values = torch.fx.node.map_arg(args, lambda operand: operand.meta["val"])
    new.meta = {**node.meta, "val": target(*values)}
    return new


def replace(node, new):
    node.replace_all_uses_with(new)
    node.graph.erase_node(node)


def pad_outside_convolution(module, bug):
    for node in nodes(module, aten.conv2d.default):
        height, width = argument(node, 4, (0, 0))
        if height or width:
            amounts = [width, width, height, height]
            if bug == "off-by-one pad" and width:
                amounts[:2] = width - 1, width + 1
            if bug == "swapped pad axes":
                amounts.reverse()
            node.update_arg(0, insert(node, aten.constant_pad_nd.default, node.args[0], amounts))
            node.update_arg(4, [0, 0])


def transpose_as_permute(module, bug):
    for node in nodes(module, aten.transpose.int):
        x, first, second = node.args
        order = list(range(x.meta["val"].dim()))
        if bug == "negative axis":
            order[first], order[second] = abs(second), abs(first)
        else:
            order[first], order[second] = order[second], order[first]
        replace(node, insert(node, aten.permute.default, x, order))


def softmax_by_logarithm(module, bug):
    for node in nodes(module, aten.softmax.int):
        axis = -1 if bug == "swapped axis" else node.args[1]
        logarithm = insert(node, aten.log_softmax.int, node.args[0], axis)
        replace(node, insert(node, aten.exp.default, logarithm))


def rebuild_layer_norm(module, bug):
    for node in nodes(module, aten.layer_norm.default):
        kept = node.args[:4] if bug == "dropped eps" else node.args
        replace(node, insert(node, aten.layer_norm.default, *kept))


def sub_as_add(module, bug):
    for node in nodes(module, aten.sub.Tensor):
        x, other = node.args
        factor = -1 if bug == "dropped alpha" else -node.kwargs.get("alpha", 1)
        is_tensor = isinstance(other, torch.fx.Node)
        scaled = insert(node, aten.mul.Tensor, other, factor) if is_tensor else other * factor
        replace(node, insert(node, aten.add.Tensor, x, scaled))


def mean_as_sum(module, bug):
    for node in nodes(module, aten.mean.dim):
        x, axes = node.args[:2]
        keepdim = node.args[2] if bug == "omitted argument" else argument(node, 2, False)
        total = insert(node, aten.sum.dim_IntList, x, axes, keepdim)
        count = x.meta["val"].numel() // total.meta["val"].numel()
        if bug == "first axis only":
            count = x.meta["val"].size(axes[0]) if x.meta["val"].dim() else 1
        replace(node, insert(node, aten.div.Tensor, total, count))


def linear_on_a_batch(module, bug):
    for node in nodes(module, aten.linear.default):
        batched = insert(node, aten.unsqueeze.default, node.args[0], 0)
        product = insert(node, aten.linear.default, batched, *node.args[1:])
        if bug == "stale metadata":
            product.meta["val"] = node.meta["val"]
        if bug == "missing metadata":
            result = insert(node, aten.squeeze.dim, product, 0)
            del product.meta["val"]
        elif bug == "squeezes every axis":
            result = insert(node, aten.squeeze.default, product)
        else:
            result = insert(node, aten.squeeze.dim, product, 0)
        if bug == "lost source line":
            del batched.meta["stack_trace"]
        if bug == "use before definition":
            product.append(batched)
        replace(node, result)


def relu_in_place(module, bug):
    for node in nodes(module, aten.relu.default):
        x = node.args[0]
        if x.target is aten.sub.Tensor and (bug == "shared operand" or len(x.users) == 1):
            node.target = aten.relu_.default


FUNCTIONS = {
    "off-by-one pad": (pad_outside_convolution, ["conv2d"], "output 0 differs"),
    "swapped pad axes": (pad_outside_convolution, ["conv2d"], "output 0 is float32|not run"),
    "negative axis": (transpose_as_permute, ["transpose"], "raised|output"),
    "swapped axis": (softmax_by_logarithm, ["softmax"], "output 0 differs"),
    "dropped eps": (rebuild_layer_norm, ["layer_norm"], "output 0 differs"),
    "dropped alpha": (sub_as_add, ["sub"], "output 0 differs"),
    "omitted argument": (mean_as_sum, ["mean"], "it raised IndexError"),
    "first axis only": (mean_as_sum, ["mean"], "output 0 differs"),
    "stale metadata": (linear_on_a_batch, ["linear"], "shape metadata of linear.* says"),
    "missing metadata": (linear_on_a_batch, ["linear"], "has no shape metadata"),
    "squeezes every axis": (linear_on_a_batch, ["linear"], r"output 0 is float32\["),
    "lost source line": (linear_on_a_batch, ["linear"], "lost its source line"),
    "use before definition": (linear_on_a_batch, ["linear"], "the graph is not valid"),
    "shared operand": (relu_in_place, ["sub", "relu"], "output . differs"),
}


def search(a_pass, operators):
    """The first model that the pass fails on, and why."""
    longest = 1 if len(operators) == 1 else 4
    for case in seeded_models(0, 150, operators, max_operators=longest):
        try:
            check_pass(a_pass, *case)
        except AssertionError as error:
            return case, str(error)
    pytest.fail("no model shows the bug")


@pytest.mark.parametrize("bug", FUNCTIONS)
def test_a_bug_in_a_plain_pass_is_found(bug):
    function, operators, symptom = FUNCTIONS[bug]
    case, _ = search(partial(function, bug=bug), operators)
    with pytest.raises(AssertionError, match=symptom) as caught:
        check_pass(partial(function, bug=bug), *case)
    assert repr(case[0]) in str(caught.value)
    check_pass(partial(function, bug=None), *case)


class LeakyRelu(Rule):
    code: str = "OWN001"
    ops: frozenset = frozenset({aten.leaky_relu})
    effect: Effect = Effect.CRASH

    def check(self, call):
        return Violation("a leaky ReLU")

    @staticmethod
    def fix(x, negative_slope):
        return x.relu() - negative_slope * (-x).relu()


class AssumesSmallSlope(LeakyRelu):
    @staticmethod
    def fix(x, negative_slope):
        return torch.maximum(x, x * negative_slope)


class LosesUnitAxes(LeakyRelu):
    @staticmethod
    def fix(x, negative_slope):
        return LeakyRelu.fix(x, negative_slope).squeeze()


class AssumesAnImage(LeakyRelu):
    def check(self, call):
        return Violation("a leaky ReLU") if call.input.shape[3] > 0 else None


class FixesNothing(LeakyRelu):
    @staticmethod
    def fix(x, negative_slope):
        return F.leaky_relu(x, negative_slope)


@pytest.mark.parametrize(
    ("rule", "symptom"),
    [
        (AssumesSmallSlope, "it computes something else"),
        (LosesUnitAxes, "it gives float32"),
        (AssumesAnImage, "its check failed"),
        (FixesNothing, "still breaks the rule"),
    ],
)
def test_a_bug_in_a_rule_is_found_though_fxmend_leaves_the_graph_right(rule, symptom):
    case, message = search(rule(), ["leaky_relu"])
    assert symptom in message
    assert [finding.status for finding in check_pass(LeakyRelu(), *case).findings] == ["repaired"]
