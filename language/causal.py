"""A causal model as the one `forward` that ExecuTorch's LLM runner calls, or as two methods."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fxmend.diagnostics import InputError, Target
from fxmend.diagnostics.errors import summarize
from fxmend.language import texts
from fxmend.language.agreement import Conversation, RunnerResult, judged, require_same_logits
from fxmend.language.contract import Contract, call_at
from fxmend.language.steps import CausalDecoder, with_own_cache
from fxmend.language.texts import Calls, Text
from fxmend.passes.graph.capture import Model, capture
from fxmend.passes.graph.export import Export
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import aten
from fxmend.passes.graph.tensors import depends_on_data

if TYPE_CHECKING:
    from fxmend.lowering import Lowered

_SEPARATE = (
    "prefill and decode share the cache, so only code that gives them one set of arenas can use"
    " this program: Python's runtime, or C++ Module with share_memory_arenas=true. TextLLMRunner,"
    " Android's LlmModule and Module, and optimum-executorch cannot. For those, leave"
    " separate_prefill out."
)


class Forward(Contract):
    """`forward(int64[1, n], int64[n])` gives the logits after the last token, and keeps the cache.

    Unless `takes_prompts`, n is 1. Without `samples`, the model writes its own.
    """

    runner = "ExecuTorch's TextLLMRunner"

    def __init__(
        self, model: Any, max_length: int, samples: list[Text], takes_prompts: bool = True
    ) -> None:
        super().__init__(model, max_length)
        self.decoder = CausalDecoder(model, max_length)
        self.samples, self.takes_prompts = samples, takes_prompts

    @functools.cached_property
    def texts(self) -> list[Text]:
        if self.samples:
            return [text[: self.max_length] for text in self.samples]
        begin = self.model.generation_config.bos_token_id
        start = next(iter(self.end_tokens), 0) if begin is None else begin
        return texts.written_by(with_own_cache(self.decoder), start, self.max_length)

    def export(self, target: Target) -> Export:
        self._require_faithful_steps([1, 1, 1])
        notes = [] if self.samples else ["The samples are texts that the model wrote itself."]
        if self.takes_prompts and target.capabilities.takes_dynamic_shapes:
            try:
                self._require_faithful_steps([2, 2, 1])
                calls = texts.prompt_calls(self.texts, self.max_length)
                forward = self._captured(target, calls, longest=self.max_length - 1)
                return Export({"forward": forward}, self._metadata(is_dynamic=True), notes)
            except InputError as error:
                why = str(error).splitlines()[0]
                notes.append(f"forward takes one token at a time. With more: {why}")
        forward = self._captured(target, texts.single_token_calls(self.texts, self.max_length))
        return Export({"forward": forward}, self._metadata(is_dynamic=False), notes)

    def generate(self, lowered: Lowered, prompt: Tensor, forced: Sequence[int]) -> Iterator[int]:
        tokens = [*prompt[0].tolist(), *forced]
        if len(tokens) >= self.max_length:
            raise InputError(f"The prompt must have from 1 to {self.max_length - 1} tokens.")
        with lowered.session() as session:

            def step(tokens: list[int], at: int) -> Tensor:
                return session.run_method(self._method_for(tokens), *call_at(tokens, at))

            at, length_of = 0, self._chunking(lowered)
            while at < len(tokens):
                chunk = tokens[at : at + length_of(len(tokens) - at)]
                logits, at = step(chunk, at), at + len(chunk)
            yield from self.greedy(logits, at, lambda token, at: step([token], at))

    def check(self, lowered: Lowered, seconds: float) -> RunnerResult:
        from fxmend.lowering.worker.text_runner import DEFAULT_END, converse

        prompts = self._prompts()
        vocabulary = self.metadata()["get_vocab_size"]
        answers = converse(lowered.buffer, vocabulary, prompts, seconds)
        if isinstance(answers, str):
            return RunnerResult(why_not=answers)
        conversations = []
        for (prompt, limit), answer in zip(prompts, answers, strict=True):
            with torch.no_grad():
                logits = self.model(torch.tensor([prompt + answer[:-1]]), use_cache=False).logits
            about = f"a prompt of length {len(prompt)}"
            count = self.max_length - len(prompt) if limit is None else limit
            conversations.append(Conversation(about, answer, logits[0, len(prompt) - 1 :], count))
        return judged(conversations, self.end_tokens or [DEFAULT_END], lowered.report)

    def _prompts(self) -> list[tuple[list[int], int | None]]:
        """Give prompts, each with its number of new tokens. The first runs to the cache's end.

        It leaves its traces in all the state, where the shortest prompt would show them most.
        """
        room = self.max_length
        prompts: list[tuple[list[int], int | None]] = []
        prompts.append((texts.joined(self.texts, max(1, room - 8)), None))
        for skip, length in enumerate((1, 5, 17), 1):
            if length < room:
                prompt = texts.joined(self.texts[skip % len(self.texts) :], length)
                prompts.append((prompt, min(12, room - length)))
        return prompts

    def _method_for(self, tokens: list[int]) -> str:
        return "forward"

    def _chunking(self, lowered: Lowered) -> Callable[[int], int]:
        """Say, for a number of tokens still to be fed, how many the next call takes."""
        from fxmend.runtime import read_pte

        (forward,) = (each for each in read_pte(lowered.buffer).methods if each.name == "forward")
        return lambda pending: pending if forward.inputs[0].dynamic else 1

    def _metadata(self, is_dynamic: bool) -> dict[str, Any]:
        begin = self.model.generation_config.bos_token_id
        return self.metadata(get_bos_id=begin, enable_dynamic_shape=is_dynamic)

    def _captured(self, target: Target, calls: Calls, longest: int | None = None) -> Model:
        shapes = None
        if longest:
            length = torch.export.Dim("length", max=longest)
            shapes = {1: length}, {0: length}
        method = self._with_fixed_sizes(lambda step: capture(step, calls[0], None, shapes, calls))
        nodes_of = functools.partial(method.program.graph.find_nodes, op="call_function")
        for node in nodes_of(target=aten.scaled_dot_product_attention.default):
            Mark.LLM_KERNELS.set(node, "the runner links them")
        products = nodes_of(target=aten.linear.default)
        if products and target.numbers.weight_bits == 4:
            # No later layer averages the head's rounding away, so it changes the chosen token.
            Mark.WIDE.set(max(products), "it gives the logits")
        return method

    def _with_fixed_sizes(self, export: Callable[[CausalDecoder], Model]) -> Model:
        """Export the decoder, and give it the positions if a size would otherwise depend on them.

        Some models make a mask as long as the text so far, only to count positions on it.
        """
        try:
            first: Model | InputError = export(self.decoder)
        except InputError as error:
            first = error
        if isinstance(first, InputError) or _has_sizes_from_data(first):
            with contextlib.suppress(InputError):
                other = export(CausalDecoder(self.model, self.max_length, gives_positions=True))
                if not _has_sizes_from_data(other):
                    return other
        if isinstance(first, InputError):
            raise first
        return first

    def _require_faithful_steps(self, lengths: list[int]) -> None:
        """Feed a text in calls of these lengths, twice, and compare with the model on all of it."""
        text = texts.joined(self.texts, min(sum(lengths), self.max_length))
        decoder = with_own_cache(self.decoder)
        with torch.no_grad():
            expected = self.model(torch.tensor([text]), use_cache=False).logits
        for _conversation in range(2):
            at = 0
            for length in lengths:
                if not (chunk := text[at : at + length]):
                    break
                try:
                    with torch.no_grad():
                        logits = decoder(*call_at(chunk, at))
                except Exception as error:
                    raise InputError(f"The model raises {summarize(error)}") from error
                at += len(chunk)
                require_same_logits(expected[:, at - 1 : at], logits)


class PrefillAndDecode(Forward):
    """`prefill` takes up to `prefill_length` tokens and `decode` one. They share the cache."""

    def __init__(
        self, model: Any, max_length: int, samples: list[Text], prefill_length: int
    ) -> None:
        super().__init__(model, max_length, samples)
        self.prefill_length = prefill_length

    def export(self, target: Target) -> Export:
        self._require_faithful_steps([2, 2, 1])
        count, is_dynamic = self.prefill_length, target.capabilities.takes_dynamic_shapes
        long = texts.joined(self.texts, self.max_length)
        starts = [*(texts.joined([text], count) for text in self.texts), long[:count]]
        prefill = [call_at(start, 0) for start in starts]
        # decode goes on from the last prefill.
        decode = [*texts.one_by_one(long, count), *texts.one_by_one(long[:count])]
        later = range(count, self.max_length - count + 1, count)
        prefill += [call_at(long[at : at + count], at) for at in later]
        methods = {
            "prefill": self._captured(target, prefill, longest=count if is_dynamic else None),
            "decode": self._captured(target, decode),
        }
        return Export(methods, self._metadata(is_dynamic) | {"get_max_seq_len": count}, [_SEPARATE])

    def check(self, lowered: Lowered, seconds: float) -> RunnerResult:
        return RunnerResult(why_not="it gives prefill and decode separate arenas")

    def _method_for(self, tokens: list[int]) -> str:
        return "prefill" if len(tokens) > 1 else "decode"

    def _chunking(self, lowered: Lowered) -> Callable[[int], int]:
        is_dynamic = lowered.report.target.capabilities.takes_dynamic_shapes
        least = 2 if is_dynamic else self.prefill_length
        return lambda pending: self.prefill_length if pending >= least else 1


def _has_sizes_from_data(method: Model) -> bool:
    return any(depends_on_data(node.meta.get("val")) for node in method.program.graph.nodes)
