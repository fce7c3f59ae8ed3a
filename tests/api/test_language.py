"""Language models, with tiny random weights."""

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.executorch import convert_and_export_with_cache

import fxmend
from fxmend import InputError, LanguageModel
from fxmend.lowering import run_program
from support import FP16, codes, db

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def causal(kind="llama", **config):
    config = AutoConfig.for_model(kind, **SIZES | HEADS | TOKENS | config)
    return AutoModelForCausalLM.from_config(config).eval()


def texts(count, length):
    return torch.randint(3, 64, (count, length)).tolist()


def greedy(model, prompt, count):
    return model.generate(prompt, max_new_tokens=count, do_sample=False)[0].tolist()


@pytest.mark.parametrize(
    ("target", "kind", "config"),
    [(FP16, "llama", {}), ("xnnpack", "mistral", {"sliding_window": 5})],
)
def test_a_causal_model_generates_as_it_does_in_eager_mode(target, kind, config):
    model, (prompt,) = causal(kind, **config), texts(1, 7)
    language = LanguageModel(model, texts(2, 8), max_length=16, prefill_length=4)
    lowered = fxmend.lower(language, target=target)
    assert lowered.report.ok and lowered.report.placement.delegate_calls.get("QnnBackend", 2) == 2
    assert prompt + language.generate(lowered, prompt, 6) == greedy(
        model, torch.tensor([prompt]), 6
    )
    assert run_program(lowered.buffer, [], "get_max_context_len") == [16]
    assert run_program(lowered.buffer, [], "get_eos_ids") == [2]


def test_an_encoder_decoder_generates_from_a_padded_input():
    sizes = {
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 16,
        "num_layers": 1,
        "num_heads": 2,
        "vocab_size": 64,
    }
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, initializer_factor=3.0)
    model, source = (
        transformers.T5ForConditionalGeneration(config).eval(),
        torch.tensor([[5, 9, 7, 1, 0, 0]]),
    )
    language = LanguageModel(model, texts(2, 6), max_length=8)
    lowered = fxmend.lower(language, target="xnnpack")
    assert lowered.report.ok and [0, *language.generate(lowered, source, 5)] == greedy(
        model, source[:, :4], 5
    )
    with lowered.session() as session, torch.no_grad():
        session.run_method("prefill", source)
        want = model(source[:, :4], decoder_input_ids=torch.tensor([[0, 11]])).logits[:, 1:]
        assert db(want, session.run_method("decode", torch.tensor([[11]]), torch.tensor([1]))) > 80


def test_what_transformers_exports_goes_in_unmodified():
    model, (text, later) = causal(), texts(2, 12)
    cache = {
        "cache_implementation": "static",
        "cache_config": {"batch_size": 1, "max_cache_len": 16},
    }
    with torch.no_grad():
        want = model(torch.tensor([later])).logits
    model.generation_config = transformers.GenerationConfig(use_cache=True, **cache)
    program, target = convert_and_export_with_cache(model), "qnn:SM8650:16a8w"

    def steps(ids):
        return [
            {"input_ids": torch.tensor([[t]]), "cache_position": torch.tensor([at])}
            for at, t in enumerate(ids)
        ]

    assert "PRG014" in codes(fxmend.diagnose(program, steps(text)[0], target))
    lowered = fxmend.lower(program, steps(text)[0], target, calibration=steps(text))
    assert lowered.report.ok and all(each.in_delegate for each in lowered.report.state)
    with lowered.session() as session:
        assert db(want, torch.cat([session(**step) for step in steps(later)], 1)) > 20


def test_diagnose_foresees_that_a_7b_model_needs_several_contexts():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(transformers.LlamaConfig(use_cache=False)).eval()
        ids = torch.zeros(1, 8, dtype=torch.int64)
    program = torch.export.export(model, (ids,))
    (finding,) = (f for f in fxmend.diagnose(program, target=FP16).findings if f.code == "PRG013")
    assert "13.5 GB in fp16, so they need 4 contexts" in finding.message
    assert "PRG013" not in codes(fxmend.diagnose(program, target="qnn:SM8650:16a4w"))


@pytest.mark.parametrize(
    ("samples", "options", "cause"),
    [
        (["some text"], {}, "token ids"),
        ([], {}, "at least one"),
        ([[1]], {"max_length": 8}, "less than"),
    ],
)
def test_bad_samples_are_named(samples, options, cause):
    with pytest.raises(InputError, match=cause):
        LanguageModel(causal(), samples, **options)
