"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import QNN, QNN_FLOAT, Rule, Scope, Violation
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.decompose import decomposition
from fxmend.passes.forms.folding import LARGEST_CONSTANT
from fxmend.passes.forms.pieces import fenced, raised, with_size
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import IDENTITIES, RESHAPES, Ops, aten, call_by_name, family_of, ops
from fxmend.passes.graph.qdq import Encoding, is_dq, operand_of, quantized
from fxmend.passes.graph.tensors import tensors_in
from fxmend.passes.rewriting.rewrite import Declined, Rewrite
from fxmend.passes.rewriting.tracing import trace
from fxmend.passes.rules.masks import is_in_the_future

# A product by broadcasting holds every term at once.
_MOST_TERMS = 2**22
# The backend gives their input a height of one.
_OF_ONE_AXIS = ops("conv1d conv_transpose1d max_pool1d avg_pool1d adaptive_avg_pool1d")


class VectorOperand(Rule):
    """QNN's matrix products need operands of rank 2 or more, and the operators are kept whole."""

    code: str = "MAT001"
    ops: Ops = ops("linear matmul")
    effect: Effect = Effect.CRASH
    scope: Scope = QNN
    remedy: str = "makes the vector a matrix"
    witness = Witness(F.linear, (3, 7), weight=(7,))

    def check(self, call: Call) -> Violation | None:
        vectors = [call.weight] if call.op is aten.linear else [call.input, call.other]
        if any(tensor.dim() == 1 for tensor in vectors):
            return Violation(f"an operand of {call.name} is a vector")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return call.rewritten(
            _linear if call.op is aten.linear else _matmul, list(call.result.shape)
        )


def _linear(shape: list[int], x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    own_bias = None if bias is None else bias.reshape(1)
    return F.linear(raised(x, 2), weight.reshape(1, -1), own_bias).reshape(shape)


def _matmul(shape: list[int], x: Tensor, other: Tensor) -> Tensor:
    return (raised(x, 2) @ (other.reshape(-1, 1) if other.dim() == 1 else other)).reshape(shape)


class WideProductOnOldChip(Rule):
    """A product of two 16-bit activations needs HTP v73, and the quantizer asks for it on any chip.

    On an older one the matmul is kept whole and refused. In a q/dq graph, fxmend requantizes the
    second operand to 8 bits. A float graph cannot say that, so there it multiplies and sums.
    """

    code: str = "MAT002"
    ops: Ops = ops("matmul mm bmm scaled_dot_product_attention")
    effect: Effect = Effect.CRASH
    scope: Scope = Scope(backend="qnn", activation_bits=16)
    remedy: str = "gives the second operand 8 bits, or multiplies and sums"
    exact: bool = False
    help: str = "Use `fxmend lower`, 8a8w, or a chip with HTP v73 or later."
    witness = Witness(torch.matmul, (3, 6), (6, 4), target="qnn:SA8295:16a8w")

    def check(self, call: Call) -> Violation | None:
        if (
            not call.target.chip
            or call.target.chip.htp >= 73
            or not tensors_in(call.result)[0].is_floating_point()
        ):
            return None
        second: Any = call.node.args[1]
        if call.is_quantized and not (is_dq(second) and Encoding.of(second).is_wide):
            return None
        effect = None if call.op is aten.matmul else Effect.CPU_FALLBACK
        message = f"{call.name} multiplies 16-bit tensors, which needs HTP v73"
        return Violation(
            message, effect, handled_by=Feature.QUANTIZER if call.will_be_quantized else None
        )

    def rewrite(self, call: Call) -> Rewrite:
        second: Any = call.node.args[1]
        if call.is_quantized:
            narrow = Encoding(1.0, 0, 0, 255, torch.uint8).fitted(*call.at(second).value_range())
            return Rewrite(_requantized, call.node.target, call["input"], second, narrow.arguments)
        if call.op is aten.scaled_dot_product_attention:
            return decomposition(call)
        if call.result.numel() * call.input.shape[-1] > _MOST_TERMS:
            raise Declined("the product is too large to multiply out")
        return Rewrite(_multiplied_out, call["input"], second)


def _requantized(target: Any, x: Tensor, other: Tensor, encoding: Any) -> Tensor:
    codes = quantized.quantize_per_tensor(other, *encoding)
    return target(x, quantized.dequantize_per_tensor(codes, *encoding))


def _multiplied_out(x: Tensor, other: Tensor) -> Tensor:
    rank = max(x.dim(), other.dim())
    return (raised(x, rank).unsqueeze(-2) * raised(other, rank).mT.unsqueeze(-3)).sum(-1)


class WideProductWithItself(Rule):
    """With 16-bit activations, a product's operands need different encodings, one for each tensor.

    Where both are one tensor, the quantizer gives both the second's, and QNN refuses that.
    """

    code: str = "MAT003"
    ops: Ops = ops("matmul mm bmm")
    effect: Effect = Effect.CRASH
    scope: Scope = Scope(backend="qnn", activation_bits=16)
    remedy: str = "reads the second operand through a reshape"
    witness = Witness(lambda x: x @ x, (4, 4))

    def check(self, call: Call) -> Violation | None:
        if call.will_be_quantized and len(call.node.all_input_nodes) == 1:
            effect = None if call.op is aten.matmul else Effect.CPU_FALLBACK
            return Violation(f"{call.name} multiplies a tensor by itself", effect)
        return None

    @staticmethod
    def fix(x: Tensor, same: Tensor) -> Tensor:
        return x @ fenced(same)


class AttentionRanks(Rule):
    """The pass that decomposes attention takes axis 1 of its query and key for the heads.

    It raises "SDPA head mismatch" where they differ there: with one shared key head, with operands
    of different ranks, or with sequences of two lengths below rank 4.
    """

    code: str = "MAT004"
    ops: Ops = ops("scaled_dot_product_attention")
    effect: Effect = Effect.CRASH
    scope: Scope = QNN
    remedy: str = "raises them to rank 4, and broadcasts them explicitly"
    witness = Witness(F.scaled_dot_product_attention, (3, 4, 2), (3, 5, 2), (3, 5, 2))

    def check(self, call: Call) -> Violation | None:
        if call.query.shape[1] == call.key.shape[1] or (call.enable_gqa and call.key.dim() == 4):
            return None
        shapes = list(call.query.shape), list(call.key.shape)
        return Violation("the query {} and the key {} differ in axis 1".format(*shapes))

    def rewrite(self, call: Call) -> Rewrite:
        return call.rewritten(_with_heads, list(call.result.shape))


def _with_heads(shape: list[int], *arguments: Any, **options: Any) -> Tensor:
    batch = [1, 1, *shape[:-2]][-max(2, len(shape) - 2) :]
    operands = [raised(tensor, len(batch) + 2) for tensor in arguments[:3]]
    if not options["enable_gqa"]:
        operands = [
            t if list(t.shape[:-2]) == batch else t.expand(*batch, -1, -1) for t in operands
        ]
    result = aten.scaled_dot_product_attention.default(*operands, *arguments[3:], **options)
    return result.reshape(shape)


class CosineSimilarity(Rule):
    """Cosine similarity falls apart only after the passes that would lower its norms have run.

    A constant is then left in the delegate for the CPU to read, and execution fails.
    """

    code: str = "MAT005"
    ops: Ops = ops("cosine_similarity")
    effect: Effect = Effect.CRASH
    scope: Scope = QNN
    remedy: str = "multiplies the normalized operands, and sums"
    witness = Witness(lambda x, w: F.cosine_similarity(x * 2, w, -1), (2, 3, 6), w=(6,))

    def check(self, call: Call) -> Violation | None:
        return Violation("the norms of cosine_similarity have no builder")

    @staticmethod
    def fix(x1: Tensor, x2: Tensor, dim: int, eps: float) -> Tensor:
        shape = torch.broadcast_shapes(x1.shape, x2.shape)
        units = []
        for x in (raised(x1, len(shape)), raised(x2, len(shape))):
            x = x.expand(with_size(x.shape, dim, shape[dim])) if x.shape[dim] != shape[dim] else x
            units.append(x / (x * x).sum(dim, True).sqrt().clamp(min=eps))
        return (units[0] * units[1]).sum(dim)


class ProductBetweenReshapes(Rule):
    """HTP drops the reshapes around a matrix product where they agree in their leading axes.

    It does not check that the first one keeps the rows, and then multiplies by a part of each.
    `einsum` makes such reshapes by itself, and so does a 1-D convolution or pool that follows.
    """

    code: str = "MAT006"
    ops: Ops = ops("matmul mm bmm einsum")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN_FLOAT
    remedy: str = "keeps the product and the reshape apart, by multiplying with one"
    witness = Witness(lambda x, y: torch.einsum("abc,cz->abz", x, y), (2, 6, 7), (7, 8))

    def check(self, call: Call) -> Violation | None:
        nodes: Iterable[Node] = [call.node]
        if call.op is aten.einsum:
            nodes = trace(call.draft, decomposition(call)).graph.nodes
        if any(family_of(n.target) in self.ops and _loses_its_reshapes(n) for n in nodes):
            return Violation(f"the product of {call.name} lies between reshapes that HTP drops")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        if call.op is aten.einsum:
            return decomposition(call)
        return call.rewritten(_apart, call.node.target)


def _loses_its_reshapes(product: Node) -> bool:
    source, rows = operand_of(product), operand_of(product).meta["val"].shape
    while family_of(source.target) in RESHAPES | IDENTITIES:
        source = operand_of(source)
    before = (1, 1, 1, *source.meta["val"].shape)[-4:]
    if before[-1] == rows[-1] or math.prod(rows[:-2]) > 1:
        return False
    wanted = *before[:2], 1, product.meta["val"].shape[-1]
    return any((1, 1, 1, *shape)[-4:] == wanted for shape in _read_as(product)) and rows[-2] > 1


def _read_as(node: Node) -> Iterator[tuple[int, ...]]:
    """The shapes that the tensor is given on its way to the operators that compute with it."""
    for user in node.users:
        family, shape = family_of(user.target), node.meta["val"].shape
        if family in RESHAPES | IDENTITIES:
            yield tuple(user.meta["val"].shape)
            yield from _read_as(user)
        elif family in _OF_ONE_AXIS and operand_of(user) is node:
            yield *shape[:-1], 1, shape[-1]


def _apart(target: Any, x: Tensor, other: Tensor) -> Tensor:
    return target(x * 1.0, other)


class LinearIntoBatches(Rule):
    """HTP merges a reshape into the linear layer before it, if the middle two of four axes agree.

    It does not check the batch, and then cannot finish the graph. Attention meets this where the
    batch, the length and the number of heads are equal.
    """

    code: str = "MAT008"
    ops: Ops = ops("linear")
    effect: Effect = Effect.CRASH
    scope: Scope = QNN_FLOAT
    remedy: str = "keeps the layer and the reshape apart, by multiplying with one"
    witness = Witness(lambda x, w: F.linear(x, w).view(3, 3, 3, 2) + 1, (3, 3, 4), w=(6, 4))

    def check(self, call: Call) -> Violation | None:
        own = (1, 1, 1, *call.result.shape)[-4:]
        for shape in _read_as(call.node):
            other = (1, 1, 1, *shape)[-4:]
            if other[1:3] == own[1:3] and other[0] != own[0] and own[1] > 1 and len(shape) < 5:
                return Violation(f"the result of linear, {list(own)}, is read as {list(other)}")
        return None

    @staticmethod
    def fix(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias) * 1.0


class CausalAttention(Rule):
    """`is_causal=True` falls apart into index arithmetic, which builds the mask on the CPU.

    The fix stores the mask, or beyond 2048 by 2048 compares stored positions on the NPU. As in any
    added mask, a NaN or infinity among the hidden keys is not hidden.
    """

    code: str = "MAT007"
    ops: Ops = ops("scaled_dot_product_attention")
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN_FLOAT
    remedy: str = "adds a mask of its own, which gives the same while the hidden keys are finite"
    exact: bool = False
    witness = Witness(
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), (1, 2, 6, 4)
    )

    def check(self, call: Call) -> Violation | None:
        return Violation("attention builds its causal mask on each run") if call.is_causal else None

    def rewrite(self, call: Call) -> Rewrite:
        size = call.query.shape[-2], call.key.shape[-2]
        if math.prod(size) > LARGEST_CONSTANT:
            return Rewrite(_with_computed_mask, call.node.target, call.arguments)
        mask = torch.full(size, -torch.inf, dtype=call.query.dtype).triu(1)
        return call.again(attn_mask=raised(mask, call.query.dim()), is_causal=False)


def _with_computed_mask(target: Any, arguments: dict[str, Any]) -> Any:
    query, key = arguments["query"], arguments["key"]
    hidden = is_in_the_future(query, key)
    fills = (raised(torch.tensor(v, dtype=query.dtype), query.dim()) for v in (-torch.inf, 0.0))
    mask = torch.where(raised(hidden, query.dim()), *fills)
    return call_by_name(target, arguments | {"attn_mask": mask, "is_causal": False})


class ProductWithoutWeight(Rule):
    """XNNPACK takes a product of two matrices only as a layer, whose second one is a weight."""

    code: str = "MAT009"
    ops: Ops = ops("matmul mm")
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = Scope(backend="xnnpack")
    remedy: str = "writes it as a batch of one product"
    witness = Witness(lambda x, y: x.relu() @ y, (3, 8), (8, 5))

    def check(self, call: Call) -> Violation | None:
        x, other = (call.at(operand) for operand in call.node.args[:2])  # type: ignore[arg-type]
        if other.is_constant or other.result.dim() != 2 or x.result.dim() < 2:
            return None
        if call.result.dtype is not torch.float32:
            return None
        return Violation(f"xnnpack does not take this {call.name}, which has no weight")

    @staticmethod
    def fix(x: Tensor, other: Tensor) -> Tensor:
        rows = x.flatten(0, -2)[None].bmm(other[None])
        return rows.reshape(*x.shape[:-1], other.shape[-1])


class WeightFromTheInputs(Rule):
    """XNNPACK's quantizer gives each layer's weight a scale per channel, even one that varies.

    The kernel that would quantize it at each call aborts at the type of those scales.
    `fxmend lower` leaves a convolution with such a weight in float.
    """

    code: str = "MAT010"
    ops: Ops = ops("linear conv1d conv2d")
    effect: Effect = Effect.CRASH
    scope: Scope = Scope(backend="xnnpack", quantized=True)
    remedy: str = "writes it so that it is not quantized as a layer"
    witness = Witness(F.linear, (3, 8), (5, 8), target="xnnpack:int8")

    def check(self, call: Call) -> Violation | None:
        if call.is_quantized or Mark.FLOAT.of(call.node) or call.at(call["weight"]).is_constant:
            return None
        return Violation(f"the weight of {call.name} depends on the inputs")

    def rewrite(self, call: Call) -> Rewrite:
        if call.op is aten.linear:
            return call.rewritten(_as_matmul)
        if not call.has(Feature.PARTITIONER):
            raise Declined("only `fxmend lower` can keep a convolution in float")
        # The new node inherits the mark.
        Mark.FLOAT.set(call.node, "its weight depends on the inputs")
        return Rewrite(call.node.target, *call.node.args)  # type: ignore[arg-type]


def _as_matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x @ weight.t() if bias is None else x @ weight.t() + bias


class Products(RuleSet):
    preconditions: tuple[Rule, ...] = (
        VectorOperand(),
        WideProductOnOldChip(),
        WideProductWithItself(),
        AttentionRanks(),
        CosineSimilarity(),
        ProductBetweenReshapes(),
        CausalAttention(),
        LinearIntoBatches(),
        ProductWithoutWeight(),
        WeightFromTheInputs(),
    )
