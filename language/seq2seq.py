"""An encoder-decoder as the `encoder` and `text_decoder` that the speech runner calls."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxmend.diagnostics import InputError, Target
from fxmend.language.agreement import Conversation, RunnerResult, judged, require_same_logits
from fxmend.language.contract import Contract, call_at
from fxmend.language.steps import Encoder, TextDecoder, padding_mask, with_own_cache
from fxmend.passes.graph.capture import Model, capture
from fxmend.passes.graph.export import Export
from fxmend.passes.graph.ops import aten

if TYPE_CHECKING:
    from fxmend.lowering import Lowered

_DECODED_SOURCES, _STEPS_OF_SOURCE, _CHECKED_TOKENS = 4, 8, 24


class EncoderAndTextDecoder(Contract):
    """`encoder(source)` gives a tensor, which `text_decoder(token, it, position)` gets each step.

    Only `text_decoder` has state, so each method may have an arena of its own.
    """

    # The wheel has no binding of the speech runner.
    runner = "the speech runner's calls, with a separate arena for each method"

    def __init__(self, model: Any, max_length: int, sources: list[Tensor]) -> None:
        super().__init__(model, max_length)
        self.is_text = not sources[0].is_floating_point()
        self.sources = sources
        if not self.is_text and len({source.shape for source in sources}) > 1:
            raise InputError("The encoder's inputs differ in shape. Pad them to one length.")
        self.start = model.generation_config.decoder_start_token_id
        if self.start is None:
            raise InputError("Set the decoder_start_token_id of the model's generation_config.")
        self.encoder, self.decoder = Encoder(model), TextDecoder(model, max_length, sources[0])

    def export(self, target: Target) -> Export:
        longest, notes = max(source.shape[1] for source in self.sources), []
        constants = self.metadata(
            get_bos_id=self.start,
            decoder_start_token_id=self.start,
            get_eos_id=next(iter(self.end_tokens), None),
            enable_dynamic_shape=False,
        )
        if self.is_text and target.capabilities.takes_dynamic_shapes:
            try:
                return Export(self._methods(self.sources, max(longest, self.max_length)), constants)
            except InputError as error:
                why = str(error).splitlines()[0]
                notes.append(f"encoder takes exactly {longest} tokens. With other lengths: {why}")
        sources = [self._padded(source, longest) for source in self.sources]
        return Export(self._methods(sources), constants, notes)

    def generate(self, lowered: Lowered, prompt: Tensor, forced: Sequence[int]) -> Iterator[int]:
        if len(forced) > self.max_length - 2:
            raise InputError(f"At most {self.max_length - 2} tokens can be forced.")
        for tokens in self._transcripts(lowered, [prompt], forced):
            yield from tokens

    def check(self, lowered: Lowered, seconds: float) -> RunnerResult:
        sources = [self.sources[0], self.sources[-1]]
        counts, conversations = (self.max_length - 1, min(_CHECKED_TOKENS, self.max_length - 1)), []
        transcripts = self._transcripts(lowered, sources, ())
        for number, tokens in enumerate(transcripts):
            answer = list(itertools.islice(tokens, counts[number]))
            logits = self._model_logits(sources[number], [self.start, *answer[:-1]])[0]
            about = f"the {('first', 'last')[number]} sample"
            conversations.append(Conversation(about, answer, logits, counts[number]))
        return judged(conversations, self.end_tokens, lowered.report)

    def _transcripts(
        self, lowered: Lowered, sources: Sequence[Tensor], forced: Sequence[int]
    ) -> Iterator[Iterator[int]]:
        """Give the tokens for each source in turn, with no reset between them."""
        from fxmend.runtime import read_pte

        (method,) = (each for each in read_pte(lowered.buffer).methods if each.name == "encoder")
        takes = method.inputs[0]
        # The methods of one session would share an arena.
        with lowered.session() as encoder, lowered.session() as decoder:
            for source in sources:
                if takes.shape and not takes.dynamic:
                    source = self._padded(source, takes.shape[1])
                encoded = encoder.run_method("encoder", source)

                def step(token: int, at: int, encoded: Tensor = encoded) -> Tensor:
                    return decoder.run_method("text_decoder", *_step_inputs(token, encoded, at))

                for at, token in enumerate([self.start, *forced]):
                    logits = step(token, at)
                yield self.greedy(logits, 1 + len(forced), step)

    def _methods(self, sources: list[Tensor], longest: int | None = None) -> dict[str, Model]:
        shapes: Any = (None, None)
        if longest:
            length = torch.export.Dim("source_length", max=longest)
            shapes = ({1: length},), (None, {2: length}, None)
            # Export would take the length of an example of one token for fixed.
            sources = sorted(sources, key=lambda source: source.shape[1] == 1)
        encoder = capture(self.encoder, sources[:1], None, shapes[0], [(s,) for s in sources])
        _drop_unused(encoder.program)
        steps = self._steps(sources)
        decoder = capture(self.decoder, steps[0], None, shapes[1], steps)
        return {"encoder": encoder, "text_decoder": decoder}

    @torch.no_grad()
    def _steps(self, sources: list[Tensor]) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Give the calls by which the model answers some sources. The last fills the cache."""
        decoder, steps = with_own_cache(self.decoder), []
        chosen = sources[:_DECODED_SOURCES]
        for source in chosen:
            count = self.max_length if source is chosen[-1] else _STEPS_OF_SOURCE
            encoded, tokens, answer = self.encoder(source), list[int](), list[int]()
            for at in range(min(count, self.max_length)):
                # What a model writes after its end token is nothing that an app would feed it.
                has_ended = bool(answer) and answer[-1] in self.end_tokens
                tokens.append([self.start, *answer][at % len(answer) if has_ended else at])
                steps.append(_step_inputs(tokens[-1], encoded, at))
                logits = decoder(*steps[-1])
                if not has_ended:
                    answer.append(int(logits.argmax()))
            require_same_logits(self._model_logits(source, tokens)[:, -1:], logits)
        return steps

    @torch.no_grad()
    def _model_logits(self, source: Tensor, tokens: list[int]) -> Tensor:
        given = {"decoder_input_ids": torch.tensor([tokens]), **padding_mask(self.model, source)}
        return self.model(source, **given, use_cache=False).logits

    def _padded(self, source: Tensor, length: int) -> Tensor:
        if not self.is_text or source.shape[1] >= length:
            return source
        if (pad := self.model.config.pad_token_id) is None:
            raise InputError(f"The model has no pad token, so give texts of {length} tokens.")
        return F.pad(source, (0, length - source.shape[1]), value=pad)


def _step_inputs(token: int, encoded: Tensor, at: int) -> tuple[Tensor, Tensor, Tensor]:
    tokens, position = call_at([token], at)
    return tokens, encoded, position


def _drop_unused(program: torch.export.ExportedProgram) -> None:
    """Remove the step of the decoder that `Encoder` ran only to have the keys and values made."""
    graph = program.graph
    for check in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(check)
    graph.eliminate_dead_code()
    program.graph_module.recompile()
