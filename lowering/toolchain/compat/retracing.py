"""Patches that spare a large graph work which grows faster than it, or which changes nothing."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import operator
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch.export import ExportGraphSignature, graph_signature
from torch.fx import Graph, GraphModule
from torch.fx.node import map_aggregate, map_arg
from torch.fx.passes.infra.pass_base import PassResult

from fxmend.passes.graph.ops import overload_of

_LOOKUPS = ("inputs_to_parameters", "inputs_to_buffers", "inputs_to_lifted_tensor_constants")
_HOOKS = ("call_operator", "call_getitem", "call_sym", "placeholder", "output", "on_attr")
# Each only replaces operators, and a later trace or the one before it has the shapes right.
_REPLACING_PASSES = (
    "NormalizeTransposePass",
    "ReplaceBrokenOpsWithFunctionalOpsPass",
    "ScalarToTensorPass",
    "SymToTensorPass",
    "RemoveMixedTypeOperators",
    "MemoryFormatOpsPass",
    "DimOrderOpsRevertPass",
)


@contextlib.contextmanager
def cached_signatures() -> Iterator[None]:
    """torch lists all of a program's weights for each question whether one node is a weight."""
    tables: dict[tuple[str, int], tuple[list[Any], int, Any]] = {}

    def forgetting(spec: Any, name: str, value: Any) -> None:
        tables.clear()
        object.__setattr__(spec, name, value)

    def cached(name: str) -> property:
        listing = getattr(ExportGraphSignature, name).fget

        def get(signature: ExportGraphSignature) -> Any:
            specs = signature.input_specs
            if tables.get(key := (name, id(specs)), (None, None))[1] != len(specs):
                tables[key] = specs, len(specs), listing(signature)
            return tables[key][2]

        return property(get)

    lookups: dict[str, Any] = {name: cached(name) for name in _LOOKUPS}
    with (
        mock.patch.multiple(ExportGraphSignature, **lookups),
        mock.patch.object(graph_signature.InputSpec, "__setattr__", forgetting),
        mock.patch.object(graph_signature.TensorArgument, "__setattr__", forgetting),
    ):
        yield


def no_idle_retraces() -> Any:
    """ExecuTorch traces the graph anew for each pass, even for one that replaces no operator."""
    from executorch.exir.pass_base import ExportPass

    retrace, traced = ExportPass.call_submodule, list[Any]()

    def only_if_needed(a_pass: Any, module: GraphModule, inputs: Any) -> PassResult:
        if type(a_pass).__name__ in _REPLACING_PASSES:
            is_idle = _is_idle(a_pass, module.graph)
        else:
            # Many passes end in a plain trace, whether or not they have changed the graph.
            is_plain = all(getattr(type(a_pass), n) is getattr(ExportPass, n) for n in _HOOKS)
            is_idle = is_plain and list(map(id, traced)) == list(map(id, _parts(module.graph)))
        if is_idle:
            return PassResult(module, False)
        result = retrace(a_pass, module, inputs)
        traced[:] = _parts(result.graph_module.graph)
        return result

    return mock.patch.object(ExportPass, "call_submodule", only_if_needed)


def _parts(graph: Graph) -> list[Any]:
    """An edit of a node replaces one of these."""
    return [part for n in graph.nodes for part in (n.target, n.args, n.kwargs, n.meta.get("val"))]


class _Replaces(Exception):
    pass


def _is_idle(a_pass: Any, graph: Graph) -> bool:
    """Show the pass each node, and see whether it hands all of them on as they are."""
    from executorch.exir.pass_base import NodeMetadata, ProxyValue

    values = {node: ProxyValue(node.meta.get("val"), node) for node in graph.nodes}
    shown: tuple[Any, ...] = ()

    def emit(_: str, *call: Any) -> Any:
        # A tensor in the place of a number would compare equal to it.
        if _identities(call[:3]) != _identities(shown):
            raise _Replaces

    with mock.patch.object(a_pass, "_fx", emit):
        try:
            for node in graph.nodes:
                if node.op == "call_function" and overload_of(node.target):
                    shown = node.target, *map_arg((node.args, node.kwargs), values.__getitem__)
                    a_pass.call_operator(*shown, NodeMetadata(node.meta))
                elif node.op.startswith("call") and node.target is not operator.getitem:
                    return False
        except Exception:  # the real trace says what is wrong
            return False
    return True


def _identities(call: Any) -> list[int]:
    found: list[Any] = []
    map_aggregate(call, found.append)
    return list(map(id, found))


@contextlib.contextmanager
def quick_observers() -> Iterator[None]:
    """For each observer, torchao tries all earlier names, and may copy the entire graph."""
    # A function of the same name hides this module in its package.
    naming = importlib.import_module("torch.ao.quantization.fx.prepare")
    prepare = importlib.import_module("torchao.quantization.pt2e.prepare")

    def namer(prefix: str) -> Any:
        def new_name(module: GraphModule) -> str:
            names = (f"{prefix}{n}" for n in itertools.count(len(module._modules)))
            return next(name for name in names if not hasattr(module, name))

        return new_name

    with (
        mock.patch.object(naming, "get_new_attr_name_with_prefix", namer),
        mock.patch.object(prepare, "_get_observer_kwargs", lambda spec: dict(vars(spec))),
    ):
        yield


@contextlib.contextmanager
def one_sweep_for_norms() -> Iterator[None]:
    """torchao removes dead code from the entire graph after each batch norm that it folds."""
    from torchao.quantization.pt2e import utils

    fold = utils.fold_bn_weights_into_conv_node

    def without_sweep(*arguments: Any, **options: Any) -> None:
        with mock.patch.object(Graph, "eliminate_dead_code", lambda *_: False):
            fold(*arguments, **options)

    with mock.patch.object(utils, fold.__name__, without_sweep):
        yield
