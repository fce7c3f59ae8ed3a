"""The last step of every backend: from Edge programs to the bytes of one `.pte`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import IO, Any

from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from fxmend.diagnostics.names import Names
from fxmend.lowering.backends.backend import Backend, LoweringOptions
from fxmend.lowering.backends.labels import add_labels
from fxmend.lowering.backends.loops import expand_loops
from fxmend.lowering.toolchain.compat.edge import edge_manager, edge_ops
from fxmend.passes.graph.contiguous import contiguous, is_permuted
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import aten, family_of
from fxmend.runtime.pte.reader import encoding_methods


def write(
    file: IO[bytes],
    edges: dict[str, Any],
    names: Mapping[str, Names],
    options: LoweringOptions,
    backend: Backend,
) -> None:
    """The `edges` are used up."""
    from executorch.exir import ExecutorchBackendConfig
    from executorch.exir.passes import MemoryPlanningPass

    constants = dict(options.constant_methods)
    for coded in (each for name, ends in options.ends.items() for each in ends.coded(name)):
        scale, zero_point = encoding_methods(coded.method, coded.role, coded.index)
        constants |= {scale: coded.scale, zero_point: coded.zero_point}
    edge = next(iter(edges.values()))
    if len(edges) > 1 or constants:
        edge = edge_manager({n: each.exported_program(n) for n, each in edges.items()}, constants)
    if options.toolchain.is_stock:
        edge.to_executorch().write_to_file(file)
        return
    add_labels(edge, names, options.padding)
    started: set[str] = set()
    for program in map(edge.exported_program, edges):
        for node, name in _state(program).items():
            # Without this, only the buffer's shape is stored.
            node.meta["et_init_buffer"] = name not in started
            started.add(name)
        expand_loops(program)
        _write_in_place(program)
        _copy_results(program)
    # Methods may be given one arena for activations, so even state of their own must lie apart.
    planning = MemoryPlanningPass(share_mutable_buffers=len(edges) > 1 and bool(started))
    config = ExecutorchBackendConfig(
        backend.last_passes(options),
        planning,
        segment_alignment=backend.alignment,
        emit_mutable_buffer_names=True,
    )
    edge.to_executorch(config).write_to_file(file)


def _state(program: ExportedProgram) -> dict[Node, str]:
    signature = program.graph_signature
    written = set(signature.buffers_to_mutate.values())
    names = {node: signature.inputs_to_buffers.get(node.name) for node in program.graph.nodes}
    return {node: str(name) for node, name in names.items() if name in written}


def _write_in_place(program: ExportedProgram) -> None:
    """ExecuTorch would copy a whole cache to update it, and then copy it back."""
    buffers = {name: node for node, name in _state(program).items()}
    output: Any = program.graph.output_node()
    for place, spec in enumerate(program.graph_signature.output_specs):
        buffer, result = buffers.get(str(spec.target)), output.args[0][place]
        if buffer is None:
            continue
        value = result.args[1] if _is(result, aten.copy) and result.args[0] is buffer else result
        readers = [user for user in buffer.users if user is not result or value is result]
        if readers == [value] and _is(value, aten.index_put) and Mark.IN_PLACE.of(value):
            value.target = edge_ops().aten.index_put_.default
        elif value is not buffer:
            continue
        if value is not result:
            result.replace_all_uses_with(value)
            program.graph.erase_node(result)
            spec.arg.name = value.name
    program.graph_module.recompile()


def _copy_results(program: ExportedProgram) -> None:
    """Copy a channels-last result, and one buffer or input that is written to another (PRG017)."""
    output: Any = program.graph.output_node()
    results, signature = list(output.args[0]), program.graph_signature
    peers: Any = {
        OutputKind.BUFFER_MUTATION: signature.inputs_to_buffers,
        OutputKind.USER_INPUT_MUTATION: {name: name for name in signature.user_inputs},
    }
    for place, spec in enumerate(program.graph_signature.output_specs):
        result = results[place]
        value = result.meta.get("val") if isinstance(result, Node) else None
        is_moved = (
            spec.kind in peers and peers[spec.kind].get(result.name, spec.target) != spec.target
        )
        if is_moved or (spec.kind is OutputKind.USER_OUTPUT and is_permuted(value)):
            order = {"dim_order": list(range(value.dim()))}  # type: ignore[union-attr]
            with program.graph.inserting_before(output):
                results[place] = program.graph.call_function(
                    edge_ops().dim_order_ops._to_dim_order_copy.default, (result,), order
                )
            results[place].meta = {"val": contiguous(value)}  # type: ignore[arg-type]
            spec.arg.name = results[place].name
    if results != list(output.args[0]):
        output.args = (tuple(results),)
        program.graph_module.recompile()


def _is(node: Node, family: Any) -> bool:
    return node.op == "call_function" and family_of(node.target) is family
