"""A working copy of a program. The user's own is never changed, and its weights are shared."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import (
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fxmend.passes.graph.capture import Model
from fxmend.passes.graph.compat import FakeTensorMode, TrainingIRVerifier, detect_fake_mode
from fxmend.passes.graph.isolation import copy_of
from fxmend.passes.graph.ops import arguments_of, aten, family_of, overload_of
from fxmend.passes.graph.tensors import values_of

T = TypeVar("T")
NAMES = "fxmend_names"
"""Where the `meta` of a finished draft's graph module holds the model's `Names`."""
_ADDED = "mended_"
_INHERITED = ("stack_trace", "nn_module_stack", "custom")


class Draft:
    """A graph that may be edited, with its stored tensors and cached analyses."""

    def __init__(self, model: Model) -> None:
        program = model.program
        self.model = model
        self.graph = _copied(program.graph)
        self.root = program.graph_module
        placeholders = self.graph.find_nodes(op="placeholder")
        self.specs = dict(zip(placeholders, program.graph_signature.input_specs, strict=True))
        for node, spec in self.specs.items():
            # A buffer that was written with a parameter's product would refuse the next write.
            value = node.meta.get("val")
            if spec.kind is not InputKind.PARAMETER and getattr(value, "requires_grad", False):
                node.meta["val"] = value.detach()
            # A fake scalar holds the real one, and would pass a write on to it.
            if getattr(value, "constant", None) is not None:
                node.meta["val"] = node.meta["val"].clone()
        self.output_specs = list(program.graph_signature.output_specs)
        tensors = {**program.state_dict, **program.constants}
        self.stored: dict[Node, Any] = {
            node: tensors[spec.target] for node, spec in self.specs.items() if spec.target
        }
        self.fake_mode = detect_fake_mode(values_of(tuple(placeholders))) or FakeTensorMode(
            shape_env=ShapeEnv()
        )
        self.edits = 0
        self.unencoded: list[Node] = []
        """New tensors of a quantized graph that still lack quantization parameters."""
        self.templates: dict[Any, Any] = {}
        self.alike: dict[Any, list[Node]] = {}
        """Constants that may be shared, by a glimpse of their values."""
        self.private: set[Node] = set()
        """Constants that were copied so as not to be shared."""
        self._converted: dict[str, Node] = {}
        self._analyses: dict[Callable[..., Any], Any] = {}
        self._taken = {name.partition(".")[0] for name in tensors}
        self._first_input = next(iter(self.inputs), None)

    def drop_string_inputs(self) -> None:
        """Export has fixed their values, and ExecuTorch's runtime cannot be handed one."""
        for node in self.inputs:
            if isinstance(getattr(self.specs[node].arg, "value", None), str):
                self.graph.erase_node(node)
                del self.specs[node]
        self._first_input = next(iter(self.inputs), None)
        given = self.model
        self.model = dataclasses.replace(
            given,
            inputs=given.inputs and without_strings(given.inputs),
            calibration=tuple(map(without_strings, given.calibration)),
            validation=tuple(map(without_strings, given.validation)),
        )

    @property
    def changed(self) -> bool:
        return self.edits > 0

    @property
    def inputs(self) -> list[Node]:
        return [node for node, spec in self.specs.items() if spec.kind is InputKind.USER_INPUT]

    @property
    def added_constants(self) -> list[Node]:
        """The stored tensors that the user's program did not have."""
        return [n for n in self.stored if str(self.specs[n].target).startswith(_ADDED)]

    @property
    def output(self) -> Node:
        return self.graph.output_node()

    @property
    def operations(self) -> list[Node]:
        return [node for node in self.graph.nodes if node.op == "call_function"]

    def analysis(self, analyse: Callable[[Draft], T]) -> T:
        """The result of `analyse`, computed once until `forget` is called."""
        if analyse not in self._analyses:
            # Comparing a dynamic size would else put a guard on it, in the user's program too.
            shapes = self.fake_mode.shape_env
            with shapes.suppress_guards() if shapes else contextlib.nullcontext():
                self._analyses[analyse] = analyse(self)
        result: T = self._analyses[analyse]
        return result

    def forget(self) -> None:
        self._analyses.clear()

    def add(self, like: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
        """A new node at the graph's insertion point, with the source line of `like`."""
        with self.fake_mode, torch.no_grad():
            value = target(*values_of(args), **values_of(kwargs))
        return self.add_known(like, value, target, args, kwargs)

    def add_known(self, like: Node, value: Any, target: Any, args: Any, kwargs: Any) -> Node:
        node = self.graph.call_function(target, tuple(args), dict(kwargs))
        node.meta = {key: like.meta[key] for key in _INHERITED if key in like.meta}
        node.meta["val"] = value
        return node

    def store(self, value: Tensor) -> Node:
        """A new constant of the program."""
        while (name := f"{_ADDED}{len(self._taken)}") in self._taken:
            self._taken.add(f"{name}'")
        self._taken.add(name)
        value = value.detach().clone(memory_format=torch.contiguous_format)
        first = self._first_input or next(n for n in self.graph.nodes if n.op != "placeholder")
        with self.graph.inserting_before(first):
            node = self.graph.placeholder(f"c_{name}")
        node.target = node.name
        node.meta["val"] = self.fake_mode.from_tensor(value, static_shapes=True)
        self.specs[node] = InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(node.name), name)
        self.stored[node] = value
        return node

    def stored_in_float32(self, node: Node) -> Node:
        """A stored tensor's float32 copy, made once. A parameter stays one, as quantizers need."""
        spec, old = self.specs[node], self.stored[node]
        name = f"{spec.target}_float32"
        if (known := self._converted.get(name)) and not known._erased:
            return known
        with self.graph.inserting_after(node):
            new = self._converted[name] = self.graph.placeholder(f"{node.name}_float32")
        value, new.target = old.detach().float(), new.name
        new.meta["val"] = self.fake_mode.from_tensor(value, static_shapes=True)
        self.specs[new] = dataclasses.replace(spec, arg=TensorArgument(new.name), target=name)
        is_parameter = spec.kind is InputKind.PARAMETER
        self.stored[new] = torch.nn.Parameter(value, requires_grad=False) if is_parameter else value
        return new

    def sweep(self, nodes: Iterable[Node]) -> None:
        """Erase those of `nodes` that nothing reads, and whatever only they read."""
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if node._erased or (node.op == "placeholder" and node not in self.stored):
                continue
            checks = [user for user in node.users if user.target is ASSERT_METADATA]
            if len(checks) == len(node.users) and node.target is not aten.copy_.default:
                pending += node.all_input_nodes
                for dead in (*checks, node):
                    self.graph.erase_node(dead)
                self.specs.pop(node, None)
                self.stored.pop(node, None)

    def finish(self) -> ExportedProgram:
        """The draft as a program, which owns a copy of each buffer that a run would write to."""
        original = self.model.program
        graph = _copied(self.graph)
        if self.changed:
            # A rewrite may change strides, and `view` refuses some that `reshape` takes.
            for node in graph.nodes:
                if node.target in (aten.view.default, aten._unsafe_view.default):
                    node.target = aten.reshape.default
        state: dict[str, Any] = {}
        constants: dict[str, Any] = {}
        for node, value in self.stored.items():
            spec = self.specs[node]
            persistent = spec.kind is InputKind.PARAMETER or spec.persistent
            owned = copy_of(value) if node in written_placeholders(self) else value
            (state if persistent else constants)[str(spec.target)] = owned
        signature = ExportGraphSignature(
            [copy.deepcopy(self.specs[node]) for node in self.graph.nodes if node in self.specs],
            list(map(_respecified, self.output_specs, self.output.args[0])),  # type: ignore[arg-type]
        )
        writes = any(map(writes_in_place, graph.nodes))
        program = _Program(
            root=self.root,
            graph=graph,
            graph_signature=signature,
            state_dict=state,
            range_constraints=dict(original.range_constraints),
            module_call_graph=copy.deepcopy(original.module_call_graph),
            example_inputs=original.example_inputs,
            constants=constants,
            verifiers=[TrainingIRVerifier] if writes else original.verifiers,
        )
        program.graph_module.meta[NAMES] = self.model.names
        return program

    def fork(self) -> Draft:
        """A copy to try things on, with the same node names."""
        fork = Draft(dataclasses.replace(self.model, program=self.finish()))
        fork.edits = self.edits
        private = {node.name for node in self.private}
        fork.private = {node for node in fork.stored if node.name in private}
        return fork

    def attribute(self, node: Node) -> Any:
        """What a `get_attr` node names: a branch of `torch.cond`, for instance."""
        return operator.attrgetter(str(node.target))(self.root)


ASSERT_METADATA = aten._assert_tensor_metadata.default


def writes_in_place(node: Node) -> bool:
    overload = overload_of(node.target)
    return overload is not None and overload._schema.is_mutable


def without_strings(inputs: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(value for value in inputs if not isinstance(value, str))


def _copied(graph: Graph) -> Graph:
    duplicate = Graph()
    copies: dict[Node, Node] = {}
    duplicate.output(duplicate.graph_copy(graph, copies))
    # fx renames a node that is called as a builtin is, such as `input`.
    for node, copied in copies.items():
        copied.name = node.name
    return duplicate


def written_placeholders(draft: Draft) -> set[Node]:
    """The buffers and inputs that a run writes to."""
    return draft.analysis(_written)


def state_of(draft: Draft) -> dict[str, Node]:
    """The buffers that a run writes to, by name."""
    written = written_placeholders(draft)
    return {str(draft.specs[node].target): node for node in draft.stored if node in written}


def live_nodes(draft: Draft) -> set[Node]:
    """The nodes on which an answer depends: in this call, in a later one or in another method."""
    writes = draft.graph.find_nodes(op="call_function", target=aten.copy_.default)
    by_tensor = {write.args[0]: write for write in writes}
    seen = (
        n for n, spec in draft.specs.items() if not spec.target or spec.target in draft.model.shared
    )
    pending, live = [draft.output, *seen], set()
    while pending:
        if (node := pending.pop()) not in live:
            live.add(node)
            pending += [*node.all_input_nodes, *filter(None, [by_tensor.get(node)])]
    return live


def hides_state(draft: Draft) -> bool:
    """Whether no output depends on what the state held, as in a reset."""
    needed = {draft.output}
    for node in reversed(draft.graph.nodes):
        if any(user in needed for user in node.users):
            needed.add(node)
    return needed.isdisjoint(state_of(draft).values())


def _written(draft: Draft) -> set[Node]:
    targets = {s.target for s in draft.output_specs if s.kind is not OutputKind.USER_OUTPUT}
    written = {node for node, spec in draft.specs.items() if spec.target in targets - {None}}
    for node in draft.operations:
        if node.target is aten.copy_.default:
            written |= {node.args[0]} & draft.specs.keys()
        elif family_of(node.target) in (aten.batch_norm, aten.instance_norm):
            arguments = arguments_of(node)
            if arguments.get("training") or arguments.get("use_input_stats"):
                written |= {arguments["running_mean"], arguments["running_var"]} - {None}
    return written


def _respecified(spec: OutputSpec, value: Any) -> OutputSpec:
    if not isinstance(value, Node):
        return spec
    return dataclasses.replace(spec, arg=dataclasses.replace(spec.arg, name=value.name))


class _Program(ExportedProgram):
    """A program whose module takes the `.eval()` that export scripts call as a matter of course."""

    def module(self, *args: Any, **kwargs: Any) -> GraphModule:
        module = super().module(*args, **kwargs)
        module.training = False
        module.eval = lambda: module  # type: ignore[method-assign]
        return module
