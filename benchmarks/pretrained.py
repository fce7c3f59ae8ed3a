"""Pretrained models, quantized by fxmend and by stock's defaults, on inputs that neither saw.

python benchmarks/pretrained.py [NAME ...]
"""

import sys
import time

import torch
import torch.nn.functional as F
import transformers
from common import Model
from real_inputs import RATE, photographs, phrases, sentences

import fxmend
from fxmend.lowering import run_program
from fxmend.lowering.compiler.attempt import Attempt
from fxmend.lowering.worker.failure import Failure
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.functional import open_draft


def cosine(want, got):
    return torch.cosine_similarity(want.flatten(), got.flatten(), dim=0)


def shared_probability(want, got):
    return torch.minimum(want.softmax(-1), got.softmax(-1)).sum(-1).mean()


def same_letters(want, got):
    return (want.argmax(-1) == got.argmax(-1)).float().mean()


def resnet18():
    import timm

    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True)
    return model, "qnn:QCM6490:8a8w", photographs(160), shared_probability


def dinov2_small():
    vit = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    model = Model(lambda m, image: m.vit(image).pooler_output, vit=vit)
    return model, "xnnpack:8da8w", photographs(112), cosine


def minilm():
    def embed(m, ids, mask):
        tokens = m.bert(ids, mask).last_hidden_state
        return F.normalize((tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

    name = "sentence-transformers/all-MiniLM-L6-v2"
    bert = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False)
    return Model(embed, bert=bert), "qnn:SM8650:8a8w", sentences(name), cosine


def distilbert_sst2():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    bert = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    model = Model(lambda m, ids, mask: m.bert(ids, mask).logits, bert=bert)
    return model, "xnnpack:8da4w", sentences(name), shared_probability


def wav2vec2():
    name = "facebook/wav2vec2-base-960h"
    prepare = transformers.AutoFeatureExtractor.from_pretrained(name)
    waves = prepare(phrases(), sampling_rate=RATE, return_tensors="pt").input_values
    net = transformers.Wav2Vec2ForCTC.from_pretrained(name)
    model = Model(lambda m, wave: m.net(wave).logits, net=net)
    return model, "xnnpack:8da8w", [(wave,) for wave in waves.split(1)], same_letters


def whisper_tiny_encoder():
    """Cut to two seconds, in place of thirty."""
    name, frames = "openai/whisper-tiny", 100
    prepare = transformers.AutoFeatureExtractor.from_pretrained(name)
    spectra = prepare(phrases(), sampling_rate=RATE, return_tensors="pt").input_features
    net = transformers.WhisperModel.from_pretrained(name).encoder
    net.config.max_source_positions = frames
    net.embed_positions = torch.nn.Embedding.from_pretrained(net.embed_positions.weight[:frames])
    model = Model(lambda m, spectrum: m.net(spectrum).last_hidden_state, net=net)
    samples = [(each.contiguous(),) for each in spectra[..., : 2 * frames].split(1)]
    return model, "xnnpack:8da8w", samples, cosine


def by_fxmend(model, target, samples):
    lowered = fxmend.lower(model, samples[0], target, calibration=samples)
    return (
        lowered.buffer,
        f", {len(lowered.report.lifted)} lifted{', not ok' * (not lowered.report.ok)}",
    )


def by_stock(model, target, samples):
    attempt = Attempt(fxmend.Target.parse(target))
    draft = attempt.quantize(open_draft(capture(model, samples[0], calibration=samples)))
    return attempt.lower(draft, []).compiled.buffer, ""


def cell(lower, model, target, samples, score):
    given, later = samples[: len(samples) // 2], samples[len(samples) // 2 :]
    started = time.perf_counter()
    try:
        buffer, remark = lower(model, target, given)
        seconds = time.perf_counter() - started
        with torch.no_grad():
            scores = [float(score(model(*x), run_program(buffer, x)[0])) for x in later]
    except (Failure, fxmend.FxmendError) as error:
        return f"fails: {str(error)[:70]!r}"
    return f"{sum(scores) / len(scores):.3f}, {len(buffer) / 1e6:.1f} MB, {seconds:.0f} s{remark}"


if __name__ == "__main__":
    print("| model | target | measure | fxmend | stock |\n|---|---|---|---|---|")
    for make in (resnet18, dinov2_small, minilm, distilbert_sst2, wav2vec2, whisper_tiny_encoder):
        if make.__name__ in sys.argv[1:] or not sys.argv[1:]:
            model, target, samples, score = make()
            cells = (
                cell(how, model.eval(), target, samples, score) for how in (by_fxmend, by_stock)
            )
            print("", make.__name__, target, score.__name__, *cells, "", sep=" | ", flush=True)
