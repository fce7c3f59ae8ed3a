"""Plain torch.fx passes. Each is right unless it is given the name of one of its bugs."""

import torch
from torch.fx import Node

aten = torch.ops.aten


def nodes(module, *targets):
    """In a graph that writes in place, moving or merging a call is never safe."""
    found = [node for node in module.graph.nodes if node.op == "call_function"]
    writes = any(
        getattr(node.target, "_schema", None) and node.target._schema.is_mutable for node in found
    )
    return [] if writes else [node for node in found if node.target in targets]


def argument(node, place, default):
    return node.args[place] if len(node.args) > place else default


def insert(node, target, *args):
    """A new node before `node`, with true metadata and the same source line."""
    with node.graph.inserting_before(node):
        new = node.graph.call_function(target, args)
    values = torch.fx.map_arg(args, lambda operand: operand.meta["val"])
    new.meta = {**node.meta, "val": target(*values)}
    return new


def replace(node, new):
    node.replace_all_uses_with(new)
    node.graph.erase_node(node)


def minima_by_negation(module, bug):
    for node in nodes(module, aten.amin.default):
        opposite = aten.amin.default if bug == "amin stays amin" else aten.amax.default
        negated = insert(node, aten.neg.default, node.args[0])
        replace(
            node, insert(node, aten.neg.default, insert(node, opposite, negated, *node.args[1:]))
        )


def maximum_by_where(module, bug):
    for node in nodes(module, aten.maximum.default):
        test = aten.lt.Tensor if bug == "maximum becomes minimum" else aten.gt.Tensor
        replace(node, insert(node, aten.where.self, insert(node, test, *node.args), *node.args))


def pad_outside_pool(module, bug):
    for node in nodes(module, aten.max_pool2d.default):
        height, width = argument(node, 3, (0, 0))
        if (height or width) and not argument(node, 5, False):
            fill = 0.0 if bug == "a max pool pads with zeros" else float("-inf")
            amounts = [width, width, height, height]
            node.update_arg(
                0, insert(node, aten.constant_pad_nd.default, node.args[0], amounts, fill)
            )
            node.update_arg(3, [0, 0])


def fuse_permutes(module, bug):
    for node in nodes(module, aten.permute.default):
        if (inner := node.args[0]).target is aten.permute.default:
            first, second = inner.args[1], node.args[1]
            if bug == "permutes compose backwards":
                first, second = second, first
            node.args = inner.args[0], [first[axis] for axis in second]


def fold_batch_norm(module, bug):
    for node in nodes(module, aten.batch_norm.default):
        conv, weight, bias, mean, variance, _, _, eps = node.args[:8]
        is_shared = len(conv.users) > 1 and bug != "a shared convolution is fused"
        if conv.target is not aten.conv2d.default or is_shared or conv.meta["val"].dim() != 4:
            continue
        for operand in (weight, bias, mean, variance):
            if operand is not None:
                conv.prepend(operand)
        eps = 1e-5 if bug == "batch norm has the default eps" else eps
        scale = insert(conv, aten.rsqrt.default, insert(conv, aten.add.Tensor, variance, eps))
        scale = insert(conv, aten.mul.Tensor, scale, weight or 1.0)
        shift = insert(
            conv,
            aten.rsub.Tensor if argument(conv, 2, None) else aten.rsub.Scalar,
            mean,
            argument(conv, 2, None) or 0.0,
        )
        shift = insert(
            conv, aten.add.Tensor, insert(conv, aten.mul.Tensor, shift, scale), bias or 0.0
        )
        scale = insert(conv, aten.reshape.default, scale, [-1, 1, 1, 1])
        conv.args = (
            conv.args[0],
            insert(conv, aten.mul.Tensor, conv.args[1], scale),
            shift,
            *conv.args[3:],
        )
        replace(node, conv)


def merge_slices(module, bug):
    for node in nodes(module, aten.slice.Tensor):
        inner = node.args[0]
        if inner.target is not aten.slice.Tensor:
            continue
        x, rank = inner.args[0], node.meta["val"].dim()
        if (axis := argument(node, 1, 0) % rank) == argument(inner, 1, 0) % rank:
            kept = range(x.meta["val"].shape[axis])
            for each in (inner, node):
                kept = kept[
                    argument(each, 2, None) : argument(each, 3, None) : argument(each, 4, 1)
                ]
            step = argument(node, 4, 1) if bug == "the inner step is lost" else kept.step
            node.args = x, axis, kept.start, kept.stop, step


def sub_as_add(module, bug):
    for node in nodes(module, aten.sub.Tensor):
        x, other = node.args
        factor = -1 if bug == "alpha is dropped" else -node.kwargs.get("alpha", 1)
        is_tensor = isinstance(other, Node)
        scaled = insert(node, aten.mul.Tensor, other, factor) if is_tensor else other * factor
        replace(node, insert(node, aten.add.Tensor, x, scaled))


def mean_as_sum(module, bug):
    for node in nodes(module, aten.mean.dim):
        x, axes = node.args[:2]
        total = insert(node, aten.sum.dim_IntList, x, axes, True)
        count = x.meta["val"].numel() // total.meta["val"].numel()
        if not argument(node, 2, False):
            squeezes_all = bug == "every unit axis is squeezed"
            squeeze = (
                (aten.squeeze.default, total) if squeezes_all else (aten.squeeze.dims, total, axes)
            )
            total = insert(node, *squeeze)
        replace(node, insert(node, aten.div.Tensor, total, count))


def leaky_relu_by_maximum(module, bug):
    for node in nodes(module, aten.leaky_relu.default):
        x, slope = node.args[0], argument(node, 1, 0.01)
        if slope <= 1 or bug == "a slope is taken to be small":
            replace(
                node, insert(node, aten.maximum.default, x, insert(node, aten.mul.Tensor, x, slope))
            )


def remainder_by_division(module, bug):
    for node in nodes(module, aten.remainder.Scalar):
        x, by = node.args
        rounding = aten.trunc.default if bug == "a remainder rounds to zero" else aten.floor.default
        whole = insert(node, rounding, insert(node, aten.div.Tensor, x, by))
        replace(node, insert(node, aten.sub.Tensor, x, insert(node, aten.mul.Tensor, whole, by)))


def average_pool_of_padded(module, bug):
    for node in nodes(module, aten.avg_pool2d.default):
        height, width = argument(node, 3, (0, 0))
        counts_pad = argument(node, 5, True) or bug == "the pad always counts"
        if (height or width) and counts_pad and not argument(node, 4, False):
            amounts = [width, width, height, height]
            node.update_arg(0, insert(node, aten.constant_pad_nd.default, node.args[0], amounts))
            node.update_arg(3, [0, 0])


def stack_as_cat(module, bug):
    for node in nodes(module, aten.stack.default):
        parts, axis = node.args[0], argument(node, 1, 0)
        rank = (parts[0] if bug == "a negative axis is off by one" else node).meta["val"].dim()
        axis += rank * (axis < 0)
        parts = [insert(node, aten.unsqueeze.default, part, axis) for part in parts]
        replace(node, insert(node, aten.cat.default, parts, axis))


def merge_common_calls(module, bug):
    """It names no operator."""
    seen = {}
    for node in nodes(module, *(node.target for node in module.graph.nodes)):
        settings = () if bug == "calls merge whatever their settings" else (node.args, node.kwargs)
        key = node.target, tuple(node.all_input_nodes), str(settings)
        if seen.setdefault(key, node) is not node:
            replace(node, seen[key])


def relu_before_pool(module, bug):
    pools = aten.max_pool1d.default, *[aten.avg_pool1d.default] * (bug == "relu crosses an average")
    for node in nodes(module, aten.relu.default):
        if (pool := node.args[0]).target in pools:
            early = insert(node, aten.relu.default, pool.args[0])
            replace(node, insert(node, pool.target, early, *pool.args[1:]))


BUGS = {
    "amin stays amin": minima_by_negation,
    "maximum becomes minimum": maximum_by_where,
    "a max pool pads with zeros": pad_outside_pool,
    "permutes compose backwards": fuse_permutes,
    "batch norm has the default eps": fold_batch_norm,
    "a shared convolution is fused": fold_batch_norm,
    "the inner step is lost": merge_slices,
    "alpha is dropped": sub_as_add,
    "every unit axis is squeezed": mean_as_sum,
    "a slope is taken to be small": leaky_relu_by_maximum,
    "a remainder rounds to zero": remainder_by_division,
    "the pad always counts": average_pool_of_padded,
    "a negative axis is off by one": stack_as_cat,
    "calls merge whatever their settings": merge_common_calls,
    "relu crosses an average": relu_before_pool,
}
