"""The reader against ExecuTorch's own deserializer, and against files that are not sound."""

import os
import random
import struct
import zipfile
from collections import Counter

import flatbuffers
import pytest
import torch
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, schema, to_edge_transform_and_lower
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir.tensor import get_scalar_type

import fxmend
from cases._model import Model
from fxmend.runtime import Value, read_pte
from fxmend.runtime.pte import render as render_pte


class Mixed(torch.nn.Module):
    """Two stretches that delegates take, around an operator that they leave to the CPU."""

    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 6), torch.nn.Linear(6, 3)

    def forward(self, x):
        y = self.second(torch.cumsum(self.first(x), 1))
        return y, y.argmax(1)


class Branching(torch.nn.Module):
    def forward(self, x, flag, scale):
        return torch.cond(flag, torch.sin, torch.cos, (x,)) * scale, None


def lowered(programs, partitioner=None, constants=None, **config):
    edge = to_edge_transform_and_lower(
        programs, partitioner=partitioner and [partitioner], constant_methods=constants
    )
    return edge.to_executorch(ExecutorchBackendConfig(**config)).buffer


@pytest.fixture(scope="module")
def programs():
    def mixed(**options):
        return torch.export.export(Mixed().eval(), (torch.randn(2, 4),), **options)

    branching = torch.export.export(Branching(), (torch.randn(3), torch.tensor(True), 2))
    batched = mixed(dynamic_shapes=({0: torch.export.Dim("batch", max=9)},))
    return {
        "portable": lowered(mixed()),
        "xnnpack": lowered(mixed(), XnnpackPartitioner()),
        "inline": lowered(mixed(), XnnpackPartitioner(), extract_delegate_segments=False),
        "vulkan": lowered(mixed(), VulkanPartitioner()),
        "methods": lowered({"batched": batched, "branching": branching}, constants={"size": 7}),
        "weightless": lowered(torch.export.export(torch.nn.Tanh(), (torch.randn(3),))),
    }


every_program = pytest.mark.parametrize(
    "name", ["portable", "xnnpack", "inline", "vulkan", "methods", "weightless"]
)


def as_value(value):
    if not isinstance(value, schema.Tensor):
        kind = {schema.Int: "int", schema.Null: "none"}[type(value)]
        return Value(kind=kind, number=getattr(value, "int_val", None))
    return Value(
        kind="tensor",
        dtype=str(get_scalar_type(value.scalar_type)).removeprefix("torch."),
        shape=value.sizes,
        dynamic=value.shape_dynamism != schema.TensorShapeDynamism.STATIC,
    )


def unnamed(values):
    return [value.model_copy(update={"name": None}) for value in values]


def assert_agrees_with_executorch(buffer):
    program = deserialize_pte_binary(buffer).program
    for method, plan in zip(read_pte(buffer).methods, program.execution_plan, strict=True):
        steps = [step.instr_args for chain in plan.chains for step in chain.instructions]
        kernels = [plan.operators[s.op_index] for s in steps if isinstance(s, schema.KernelCall)]
        called = [s.delegate_index for s in steps if isinstance(s, schema.DelegateCall)]
        assert method.name == plan.name
        assert unnamed(method.inputs) == [as_value(plan.values[i].val) for i in plan.inputs]
        assert unnamed(method.outputs) == [as_value(plan.values[i].val) for i in plan.outputs]
        assert method.kernel_calls == Counter(f"{k.name}.{k.overload}".rstrip(".") for k in kernels)
        assert method.delegate_calls == Counter(plan.delegates[i].id for i in called)
        assert method.planned_bytes == sum(plan.non_const_buffer_sizes)
        assert [(each.backend, each.size) for each in method.delegates] == [
            (each.id, len(program.backend_delegate_data[each.processed.index].data))
            for each in plan.delegates
        ]


@every_program
def test_agrees_with_executorch(programs, name):
    assert_agrees_with_executorch(programs[name])


def test_tells_delegated_work_from_cpu_work(programs):
    (method,) = read_pte(programs["xnnpack"]).methods
    assert method.delegate_calls == {"XnnpackBackend": 2}
    assert method.kernel_calls["aten::cumsum.out"] == 1
    assert [each.soc for each in method.delegates] == [None, None]


def test_a_dynamic_shape_is_its_upper_bound(programs):
    methods = {method.name: method for method in read_pte(programs["methods"]).methods}
    assert methods["batched"].inputs == (
        Value(kind="tensor", dtype="float32", shape=(9, 4), dynamic=True),
    )


def test_reads_a_path_as_it_reads_bytes(programs, tmp_path):
    path = tmp_path / "modèle final.pte"
    path.write_bytes(programs["xnnpack"])
    assert read_pte(path) == read_pte(str(path)) == read_pte(programs["xnnpack"])


@every_program
def test_every_truncation_is_refused(programs, name):
    buffer = programs[name]
    # Zeros at the end may be padding, which nothing refers to.
    content = len(buffer.rstrip(b"\0"))
    for size in {*range(8, 64), *range(64, content, 23), content - 1}:
        with pytest.raises(fxmend.InputError, match="truncated or corrupt"):
            read_pte(buffer[:size])


def test_a_truncated_file_is_named_with_both_sizes(programs, tmp_path):
    size = len(programs["xnnpack"])
    path = tmp_path / "cut.pte"
    path.write_bytes(programs["xnnpack"][:-100])
    with pytest.raises(fxmend.InputError, match=f"cut.pte .* {size:,} bytes.* {size - 100:,}"):
        read_pte(path)


def outcomes_of_mutations(buffer, rounds=300):
    rng, outcomes = random.Random(0), Counter()
    hostile = [0, 1, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFC, 0xFFFFFFFF, len(buffer)]
    for _ in range(rounds):
        mutant = bytearray(buffer)
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(min(len(buffer), 4096) - 4)
            struct.pack_into("<I", mutant, at & ~3, rng.choice([*hostile, rng.randrange(256)]))
            mutant[at] ^= rng.choice([0, 1 << rng.randrange(8)])
        try:
            read_pte(bytes(mutant)).model_dump_json()
            outcomes["read"] += 1
        except fxmend.InputError:
            outcomes["refused"] += 1
    return outcomes


@every_program
def test_a_mutant_is_read_or_refused(programs, name):
    assert outcomes_of_mutations(programs[name]).keys() == {"read", "refused"}


def test_shared_offsets_cannot_multiply_the_work():
    builder = flatbuffers.Builder()

    def table_that_repeats(field, child):
        builder.StartVector(4, 2000, 4)
        for _ in range(2000):
            builder.PrependUOffsetTRelative(child)
        vector = builder.EndVector()
        builder.StartObject(field + 1)
        builder.PrependUOffsetTRelativeSlot(field, vector, 0)
        return builder.EndObject()

    builder.StartObject(1)
    builder.PrependUint8Slot(0, 3, 0)
    move = builder.EndObject()
    # 24 kB that describe eight billion instructions.
    program = table_that_repeats(1, table_that_repeats(5, table_that_repeats(2, move)))
    builder.Finish(program, b"ET12")
    with pytest.raises(fxmend.InputError, match="more than a file of its size"):
        read_pte(bytes(builder.Output()))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"abc", "lacks the identifier"),
        (b"\0\0\0\0ET12" + bytes(64), "points at itself"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
        (b"\x1c\0\0\0FT01", ".ptd"),
        (b"\x1c\0\0\0ET13", "format version"),
    ],
)
def test_a_foreign_file_is_named(tmp_path, content, cause):
    (tmp_path / "model.pte").write_bytes(content)
    with pytest.raises(fxmend.InputError, match=cause):
        read_pte(tmp_path / "model.pte")


def test_an_archive_is_sent_to_lower(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt2", "w") as archive:
        archive.writestr("version", "1")
    with pytest.raises(fxmend.InputError, match="fxmend lower"):
        read_pte(tmp_path / "model.pt2")


def test_only_regular_files_are_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in [(".", "folder"), ("pipe", "pipe"), ("absent", "No such file")]:
        with pytest.raises(fxmend.InputError, match=cause):
            read_pte(tmp_path / name)


def test_the_text_shows_what_an_app_needs(programs):
    shown = render_pte.render(read_pte(programs["methods"]))
    assert "3 methods" in shown
    assert "float32[9, 4] at most (dynamic)" in shown
    assert "aten::cumsum.out, 1 call" in shown


def test_a_name_in_the_file_cannot_steer_the_terminal(programs):
    shown = render_pte.render(read_pte(programs["portable"].replace(b"forward", b"\x1b[2J\n[b")))
    assert r"method \x1b[2J\n[b" in shown


def test_a_qnn_program_names_its_soc():
    model = Model(lambda m, x: m.conv(x), conv=torch.nn.Conv2d(3, 4, 3)).eval()
    buffer = fxmend.lower(model, (torch.randn(1, 3, 8, 8),), target="qnn:SM8650:fp16").buffer
    assert_agrees_with_executorch(buffer)
    (method,) = read_pte(buffer).methods
    assert method.delegate_calls == {"QnnBackend": 1}
    assert [(each.soc, each.other_socs) for each in method.delegates] == [("SM8650", ())]
    assert "built for SM8650" in render_pte.render(read_pte(buffer))
    assert outcomes_of_mutations(buffer).keys() == {"read", "refused"}
