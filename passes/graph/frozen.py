"""What export froze of a module: its Python attributes, and its training mode.

Export notes what `forward` changed or read. Whether that matters is found out when a rule asks.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import linecache
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from fxmend.diagnostics import InputError, Source
from fxmend.passes.graph.aliases import with_buffers_followed
from fxmend.passes.graph.attributes import Attributes, values_kept
from fxmend.passes.graph.compat import with_training_flag
from fxmend.passes.graph.isolation import may_draw
from fxmend.passes.graph.ops import arguments_of, family_of, ops, overload_of
from fxmend.passes.graph.replaying import Call, Replay
from fxmend.passes.graph.source import TORCH_FOLDER
from fxmend.passes.graph.tensors import describe, place_of

_DROPOUTS = ops("dropout feature_dropout alpha_dropout feature_alpha_dropout")


class Frozen:
    """Exports a module, and leaves its attributes as they were."""

    def __init__(
        self, module: nn.Module, example: Call, export: Callable[[], ExportedProgram]
    ) -> None:
        self.module, self._example, self._export = module, example, export
        self._has_changed = False
        self.training_reads: list[Source] = []
        """The lines that read `training` of a module in training mode."""
        self.program = self._watched_export()

    @functools.cached_property
    def attributes(self) -> list[str]:
        """The attributes that `forward` changes, and that a later call's answers depend on."""
        if not self._has_changed:
            return []
        draws = any(may_draw(node.target) for node in self.program.graph.nodes)
        written = _written_parameters(self.program)
        return Replay(self.module, self._example, written, draws).deciding()

    @functools.cached_property
    def differs_from_eval(self) -> bool:
        """Whether the graph is another once no module is in training mode."""
        # Inside the branch of a `torch.cond`, a read cannot be noted.
        has_branches = any(self.program.graph_module.children())
        in_training = [module for module in self.module.modules() if module.training]
        if not (self.training_reads or (has_branches and in_training)):
            return False
        try:
            with _unchanged(self.module):
                # A module's own `eval` may do more, such as merging weights.
                for module in in_training:
                    module.training = False
                in_eval = self._export()
        except InputError:
            return True
        numbers: dict[str, int] = {}
        return _meaning(self.program, numbers) != _meaning(in_eval, numbers)

    def _watched_export(self) -> ExportedProgram:
        in_forward = contextlib.ExitStack()

        def enter(*_: Any) -> None:
            in_forward.enter_context(_noting_training_reads(self.module, self.training_reads))

        def leave(*_: Any) -> None:
            in_forward.close()
            # Once it has traced the call, export undoes some of the changes.
            self._has_changed = bool(before.changes())

        with (
            _unchanged(self.module) as before,
            in_forward,
            self.module.register_forward_pre_hook(enter, prepend=True),
            self.module.register_forward_hook(leave),
        ):
            return self._export()


@contextlib.contextmanager
def _unchanged(model: nn.Module) -> Iterator[Attributes]:
    """Export traces with fake buffers, and writes to the model's other tensors in earnest."""
    before = Attributes(model)
    try:
        with values_kept(before.tensors), with_buffers_followed(model, before):
            yield before
    finally:
        before.restore()


@contextlib.contextmanager
def _noting_training_reads(model: nn.Module, reads: list[Source]) -> Iterator[None]:
    paths = {id(module): path for path, module in model.named_modules() if module.training}

    def get(module: nn.Module) -> Any:
        if "training" not in module.__dict__:
            raise AttributeError("training")
        if not torch.compiler.is_dynamo_compiling() and id(module) in paths:
            reads.append(_reader(paths[id(module)], module))
        return module.__dict__["training"]

    def put(module: nn.Module, value: Any) -> None:
        module.__dict__["training"] = value

    with with_training_flag(property(get, put)) if paths else contextlib.nullcontext():
        yield


def _reader(path: str, module: nn.Module) -> Source:
    frame: Any = inspect.currentframe()
    frame = frame.f_back.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    return Source(
        file=file,
        line=line,
        function=frame.f_code.co_name,
        text=linecache.getline(file, line).rstrip(),
        module=path,
        module_type=type(module).__name__,
    )


def first_outside_torch(reads: list[Source]) -> Source | None:
    return min(reads, key=lambda read: read.file.startswith(TORCH_FOLDER), default=None)


def _written_parameters(program: ExportedProgram) -> list[Tensor]:
    written = {
        place_of(node.args[0].meta["val"])[0]
        for node in program.graph.nodes
        if _writes(node) and isinstance(node.args[0], Node)
    }
    names = program.graph_signature.inputs_to_parameters
    return [
        program.state_dict[names[node.name]]
        for node in program.graph.find_nodes(op="placeholder")
        if written and node.name in names and place_of(node.meta["val"])[0] in written
    ]


def _writes(node: Node) -> bool:
    overload = overload_of(node.target)
    return overload is not None and overload._schema.is_mutable


def _meaning(program: ExportedProgram, numbers: dict[str, int]) -> Any:
    """Equal for programs that compute the same. `numbers` gives each distinct value one number."""
    leaves = []
    for spec in program.graph_signature.input_specs:
        if spec.target in program.constants and spec.target not in program.graph_signature.buffers:
            leaves.append(_content(program.constants[spec.target]))
        else:
            leaves.append(spec.target or spec.arg.name)
    return program.call_spec.out_spec, _results(program.graph_module, leaves, numbers)


def _content(constant: Any) -> str:
    """Export numbers the constants that `forward` makes, so their names say nothing."""
    if type(constant) is not Tensor or constant.is_meta:
        return describe(constant)
    data = constant.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    return f"{describe(constant)} {hash(data)}"


def _results(module: GraphModule, leaves: list[str], numbers: dict[str, int]) -> list[Any]:
    """The numbers of what a graph writes and gives. Dead code and idle dropouts do not count."""
    known: dict[Node, str] = {}
    given, effects = iter(leaves), list[Any]()
    for node in module.graph.nodes:
        if node.op == "placeholder":
            text = next(given)
        elif node.op == "get_attr":
            body = getattr(module, node.target)
            places = range(len(body.graph.find_nodes(op="placeholder")))
            text = repr(_results(body, list(map(str, places)), numbers))
        elif family_of(node.target) in _DROPOUTS and not all(node.args[1:3]):
            known[node] = known[node.args[0]]
            continue
        else:
            arguments = dict(arguments_of(node)) if overload_of(node.target) else {}
            if arguments.get("dropout") == 0:
                arguments.pop("train", None)  # a recurrent layer's
            operands = map_arg(arguments or (node.args, node.kwargs), known.__getitem__)
            text = f"{node.target} {operands} after {len(effects)} writes"
        known[node] = f"#{numbers.setdefault(text, len(numbers))}"
        if node.op == "output" or _writes(node):
            effects.append(known[node])
    return effects
