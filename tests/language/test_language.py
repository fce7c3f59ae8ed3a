"""Language models, with tiny random weights."""

import sys
import time

import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.executorch import convert_and_export_with_cache
from typer.testing import CliRunner

import fxmend
from fxmend import InputError, LanguageModel, Target
from fxmend.cli import app
from fxmend.language import reporting
from fxmend.language.agreement import Conversation, judged
from fxmend.lowering import run_program
from fxmend.lowering.worker import text_runner
from fxmend.lowering.worker.client import Task
from fxmend.lowering.worker.text_runner import converse
from fxmend.passes.forms.attention import over_filled_rows
from fxmend.passes.graph.tensors import depends_on_data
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


def test_the_budget_ends_the_check_in_the_runner(monkeypatch):
    monkeypatch.setattr(reporting, "_SECONDS_PAST_THE_BUDGET", 0.001)
    # So small a model may answer before a busy machine looks at the deadline.
    monkeypatch.setattr(text_runner, "Task", lambda stage, *_: Task(stage, time.sleep, 60))
    language = LanguageModel(causal(), texts(2, 7), max_length=12)
    report = fxmend.lower(language, target="xnnpack", budget=0.01).report
    assert report.ok and report.verified and report.verification.runner.tokens == 0
    assert "TextLLMRunner, since the call used up its budget" in report.undone[-1]


def word_tokenizer():
    words = {f"w{token}": token for token in range(64)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template="{{ 1 }}")


@pytest.mark.parametrize(
    ("target", "kind", "config"),
    [
        (FP16, "llama", {}),
        ("xnnpack", "mistral", {"sliding_window": 5}),
        ("xnnpack", "lfm2", {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}),
    ],
)
def test_executorchs_runner_generates_the_models_tokens(target, kind, config):
    model, (prompt, other) = causal(kind, **config), texts(2, 7)
    model.generation_config.eos_token_id = 64  # no token ends the text
    language = LanguageModel(model, texts(2, 8), max_length=16)
    lowered = fxmend.lower(language, target=target)
    assert lowered.report.ok and lowered.report.placement.delegate_calls.get("QnnBackend", 1) == 1
    check = lowered.report.verification.runner
    assert check.same_tokens == check.tokens > 20 and "run through ExecuTorch's" in str(
        lowered.report
    )
    expected = greedy(model, torch.tensor([prompt]), 9)[7:]
    assert language.generate(lowered, prompt, 100) == expected
    # One runner holds all three conversations, and must find the cache's end by itself.
    first, _, short = converse(lowered.buffer, 64, [(prompt, None), (other, 3), ([5], 4)], 120)
    assert first == expected and [5, *short] == greedy(model, torch.tensor([[5]]), 4)


def test_xnnpack_reads_only_the_filled_cache_with_one_partition_a_layer():
    model = causal(num_hidden_layers=3)
    lowered = fxmend.lower(LanguageModel(model, texts(2, 8), 256), target="xnnpack")
    placement = lowered.report.placement
    assert lowered.report.ok and placement.cpu_kernels.get("llama::custom_sdpa.out", 0) == 3
    # One for each layer, and at most four for the ends.
    assert placement.delegate_calls["XnnpackBackend"] <= 3 + 4
    caches = sum(cache.bytes for cache in lowered.report.state)
    assert len(lowered.buffer) < 4 * model.num_parameters() + caches


def test_attention_over_filled_rows_has_the_values_and_gradients_of_masked_attention():
    query = torch.randn(1, 4, 2, 8, requires_grad=True)
    keys, values = (torch.randn(1, 2, 6, 8, requires_grad=True) for _ in range(2))
    positions, operands = torch.tensor([2, 3]), (query, keys, values)
    mask = torch.arange(6) <= positions[:, None]
    want = F.scaled_dot_product_attention(*operands, mask, scale=0.3, enable_gqa=True)
    got = over_filled_rows(*operands, positions, 0.3)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), operands) for y in (got, want))
    )


def test_qnn_splits_a_model_into_contexts_that_keep_their_caches():
    model = causal(num_hidden_layers=2)
    language, limit = LanguageModel(model, texts(1, 6), max_length=6), model.num_parameters()
    lowered = fxmend.lower(language, target=FP16, max_context_bytes=limit)
    # A weight takes two bytes, so two contexts are nearly enough.
    assert lowered.report.ok and lowered.report.placement.delegate_calls["QnnBackend"] in (2, 3)
    assert lowered.report.placement.multiply_add_share > 0.99
    assert [cache.in_delegate for cache in lowered.report.state] == [True] * 4


def test_metadata_that_misleads_the_runner_makes_the_report_not_ok():
    language = LanguageModel(causal(), texts(1, 6), max_length=12, prefill_length=1)
    lowered = fxmend.lower(language, target="portable", constant_methods={"get_max_seq_len": 4})
    assert lowered.report.verification.db > 60 and not lowered.report.ok
    assert "fails in ExecuTorch's TextLLMRunner" in lowered.report.findings[0].message


def test_the_report_says_where_the_runner_cannot_be_imported(monkeypatch):
    # The job runs in this process, whose ExecuTorch is then one that was built without the runner.
    monkeypatch.setitem(sys.modules, "executorch.extension.llm.runner", None)
    monkeypatch.setattr(text_runner, "submit", lambda job, _: job.run())
    language = LanguageModel(causal(), texts(1, 4), max_length=4, prefill_length=1)
    report = fxmend.lower(language, target="portable").report
    assert report.ok and report.verified and not report.verification.runner.tokens
    assert "not run through ExecuTorch's TextLLMRunner: it cannot be imported" in str(report)


def test_a_quantized_model_writes_text_to_round_on_and_keeps_its_tied_table_once():
    model = causal(vocab_size=2048, hidden_size=64, tie_word_embeddings=True)
    with torch.no_grad():
        model.model.embed_tokens.weight += model.model.embed_tokens.weight[0] * 2
    language = LanguageModel(model, texts(1, 4), 8)
    # Lifts would take most layers of this random model to float, where nothing is rounded.
    lowered = fxmend.lower(language, target="xnnpack:8da4w", mixed_precision=False)
    (quantization,) = lowered.report.quantization
    assert lowered.report.verified and quantization.rounding["error feedback"] >= 4
    assert len(lowered.buffer) < 1.5 * 2048 * 64


def test_tokens_that_the_model_would_not_choose_are_a_failure():
    logits = torch.randn(10, 64)
    report, best = fxmend.Report(command="lower", target=Target.parse("xnnpack")), logits.argmax(1)

    def failure(tokens):
        return judged([Conversation("a prompt", tokens.tolist(), logits, 10)], [], report).failure

    assert failure(best) is None
    assert "would not choose 1 of the 10" in str(
        failure(torch.cat([best[:9], logits[9:].argmin(1)]))
    )


def test_separate_prefill_and_decode_name_the_runners_that_can_use_them():
    model, (prompt,) = causal(), texts(1, 7)
    language = LanguageModel(model, texts(2, 8), 16, prefill_length=4, separate_prefill=True)
    lowered = fxmend.lower(language, target="portable")
    assert lowered.report.ok and "separate arenas" in lowered.report.verification.runner.why_not
    assert "APP003" in codes(lowered.report) and "LlmModule" in str(lowered.report)
    expected = greedy(model, torch.tensor([prompt]), 6)
    assert prompt + language.generate(lowered, prompt, 6) == expected


def test_without_samples_a_model_in_bfloat16_writes_its_own_and_stays_as_it_is():
    model = causal().bfloat16().train()
    export = LanguageModel(model, max_length=12).export(Target.parse(FP16))
    calls = export.methods["forward"].calibration
    assert {int(position) for _, position in calls} == set(range(12))
    assert len({int(token) for token, _ in calls}) > 4
    assert model.dtype is torch.bfloat16 and model.training


def test_a_model_that_counts_positions_on_a_growing_mask_is_given_them():
    model = causal("opt", ffn_dim=32, word_embed_proj_dim=32)
    export = LanguageModel(model, texts(1, 6), max_length=8).export(Target.parse(FP16))
    graph = export.methods["forward"].program.graph
    assert not any(depends_on_data(node.meta.get("val")) for node in graph.nodes)


def test_strings_go_through_the_checkpoints_tokenizer_which_is_saved_too(tmp_path):
    causal().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="no tokenizer"):
        LanguageModel(AutoModelForCausalLM.from_pretrained(tmp_path), ["w5 w9"])
    word_tokenizer().save_pretrained(tmp_path)
    language = LanguageModel(AutoModelForCausalLM.from_pretrained(tmp_path), ["w5 w9"])
    assert language.samples[0].tolist() == [[5, 9]]
    (script := tmp_path / "tiny_chat.py").write_text(
        "import fxmend, transformers\n"
        "def chat():\n"
        f"    model = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})\n"
        "    return fxmend.LanguageModel(model, ['w5 w9'], 4, prefill_length=1)\n"
    )
    arguments = [f"{script}:chat", "-t", "portable", "-o", tmp_path / "a.pte", "--no-verify"]
    assert CliRunner().invoke(app, ["lower", *map(str, arguments)]).exit_code == 0
    saved = tokenizers.Tokenizer.from_file(str(tmp_path / "a.tokenizer.json"))
    assert saved.encode("w7 w3").ids == [7, 3]
    assert (tmp_path / "a.chat_template.jinja").read_text() == "{{ 1 }}"


def test_an_encoder_decoder_generates_with_an_arena_for_each_method():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_decoder_layers": 1}
    config = transformers.T5Config(
        **sizes, num_heads=2, vocab_size=64, decoder_start_token_id=0, initializer_factor=3.0
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    source = torch.tensor([[5, 9, 7, 1, 0, 0]])
    language = LanguageModel(model, texts(2, 6), max_length=8)
    lowered = fxmend.lower(language, target="xnnpack")
    assert lowered.report.ok and not any(each.shared_with for each in lowered.report.state)
    assert run_program(lowered.buffer, [], "decoder_start_token_id") == [0]
    for given in (source, source[:, :4]):
        assert [0, *language.generate(lowered, given, 5)] == greedy(model, source[:, :4], 5)
    (encoded,) = run_program(lowered.buffer, [source], "encoder")
    step = [torch.tensor([[0]]), encoded, torch.tensor([0])]
    with torch.no_grad():
        want = model(source[:, :4], decoder_input_ids=step[0]).logits
    assert db(want, run_program(lowered.buffer, step, "text_decoder")[0]) > 80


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
        ([[1, 64]], {}, "from 0 to 63"),
        ([[1]], {"max_length": 8, "separate_prefill": True}, "less than"),
    ],
)
def test_bad_samples_are_named(samples, options, cause):
    with pytest.raises(InputError, match=cause):
        LanguageModel(causal(), samples, **options)
