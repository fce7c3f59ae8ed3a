"""Have ExecuTorch's own LLM runner generate from a program, in a worker."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

from fxmend.diagnostics.errors import summarize
from fxmend.lowering.worker.client import Task, submit
from fxmend.lowering.worker.operators import Kernels, kernels_for
from fxmend.lowering.worker.scratch import scratch
from fxmend.lowering.worker.shelf import make_room
from fxmend.runtime.pte.reader import read_pte

Prompts = Sequence[tuple[list[int], int | None]]
"""Token ids, each with the most new tokens. With None the runner must find the cache's end."""
DEFAULT_END = 0
"""The token at which the runner stops here, if the program names no end token."""
_FIRST_CHARACTER = 0x10000


def converse(
    buffer: bytes, vocabulary: int, prompts: Prompts, seconds: float
) -> list[list[int]] | str:
    """Give the tokens that one runner generates for each prompt, or why there is no runner.

    Raises:
        Failure: The runner raised an error, crashed or hung.
    """
    kernels = kernels_for(read_pte(buffer).calls["cpu_kernels"])
    make_room(len(buffer))
    with tempfile.TemporaryDirectory(dir=scratch()) as folder:
        paths = program, tokenizer = Path(folder, "model.pte"), Path(folder, "tokenizer.json")
        program.write_bytes(buffer)
        tokenizer.write_text(_tokenizer_of_ids(vocabulary), encoding="utf-8")
        return submit(Task("execute", _converse, *paths, prompts, kernels), seconds)


def _converse(
    program: Path, tokenizer: Path, prompts: Prompts, kernels: Kernels
) -> list[list[int]] | str:
    try:
        from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
    except (ImportError, OSError, RuntimeError) as error:
        return f"it cannot be imported ({summarize(error)})"
    kernels.load()
    runner, answers = TextLLMRunner(str(program), str(tokenizer)), []
    for prompt, limit in prompts:
        pieces: list[str] = []
        config = GenerationConfig(echo=False, max_new_tokens=limit or -1, temperature=0.0)
        text = "".join(chr(_FIRST_CHARACTER + token) for token in prompt)
        runner.generate(text, config, pieces.append)
        runner.reset()
        answers.append([ord(character) - _FIRST_CHARACTER for character in "".join(pieces)])
    return answers


def _tokenizer_of_ids(vocabulary: int) -> str:
    """The runner takes only text, so this tokenizer gives each id a character of its own.

    It has no further token, since the runner reads as many logits as the tokenizer has tokens.
    """
    characters = {chr(_FIRST_CHARACTER + token): token for token in range(vocabulary)}
    model = {"type": "BPE", "vocab": characters, "merges": []}
    return json.dumps({"added_tokens": [], "model": model}, ensure_ascii=False)
