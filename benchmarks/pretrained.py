"""Pretrained models, quantized by fxmend, stock and ONNX Runtime, on inputs that none of them saw.

python benchmarks/pretrained.py [NAME ...]    (needs onnx and onnx-ir too)
"""

import functools
import itertools
import math
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from common import Model
from real_inputs import RATE, photographs, phrases, sentences

import fxmend
from fxmend.lowering.compiler.attempt import Attempt
from fxmend.lowering.worker.failure import Failure
from fxmend.lowering.worker.host import Host
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.functional import open_draft
from fxmend.passes.graph.precisions import work_by_precision


def cosine(want, got):
    return torch.cosine_similarity(want.flatten(), got.flatten(), dim=0)


def shared_probability(want, got):
    return torch.minimum(want.softmax(-1), got.softmax(-1)).sum(-1).mean()


def halves(samples):
    return samples[: len(samples) // 2], samples[len(samples) // 2 :]


def other_photographs(size):
    """Two crops of four photographs to calibrate on, and 25 of each of four others to score."""
    grid = list(itertools.product((0, 0.25, 0.5, 0.75, 1), repeat=2))
    return halves(photographs(size))[0], halves(photographs(size, 0.8, grid))[1]


def resnet18():
    import timm

    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True)
    return model, "qnn:QCM6490:8a8w", other_photographs(160), shared_probability


def resnet50():
    import timm

    model = timm.create_model("hf_hub:timm/resnet50.a1_in1k", pretrained=True)
    return model, "xnnpack:int8", other_photographs(128), shared_probability


def dinov2_small():
    vit = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    model = Model(lambda m, image: m.vit(image).pooler_output, vit=vit)
    return model, "xnnpack:8da8w", other_photographs(112), cosine


def minilm():
    def embed(m, ids, mask):
        tokens = m.bert(ids, mask).last_hidden_state
        return F.normalize((tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

    name = "sentence-transformers/all-MiniLM-L6-v2"
    bert = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False)
    return Model(embed, bert=bert), "qnn:SM8650:8a8w", halves(sentences(name)), cosine


def distilbert_sst2():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    bert = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    model = Model(lambda m, ids, mask: m.bert(ids, mask).logits, bert=bert)
    return model, "xnnpack:8da4w", halves(sentences(name)), shared_probability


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
    return model, "xnnpack:8da8w", halves(samples), cosine


def execute(buffer, calls):
    return [outputs[0] for outputs in Host().run(buffer, [("forward", x) for x in calls], 600)]


def asked_share(work, target):
    return f"{work.get(target.numbers.name, 0) / sum(work.values()):.0%}"


def by_fxmend(model, target, samples, **options):
    options |= {"calibration": samples, "budget": math.inf}
    lowered = fxmend.lower(model, samples[0], target, **options)
    share = asked_share(lowered.report.quantization[0].multiply_adds, target)
    remark = share if lowered.report.ok else f"{share}, not ok"
    return len(lowered.buffer), functools.partial(execute, lowered.buffer), remark


def by_stock(model, target, samples):
    attempt = Attempt(target)
    draft = attempt.quantize(open_draft(capture(model, samples[0], calibration=samples)))
    buffer = attempt.lower(draft, []).compiled.buffer
    share = asked_share(work_by_precision(draft, target), target)
    return len(buffer), functools.partial(execute, buffer), share


def by_onnxruntime(model, target, samples):
    """Use the quantizer that has the target's bits, with a scale for each channel or block."""
    import onnx
    import onnxruntime
    from onnxruntime import quantization
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    names, numbers = [f"input_{place}" for place in range(len(samples[0]))], target.numbers

    def feed(inputs):
        return {name: x.numpy() for name, x in zip(names, inputs, strict=True)}

    class Reader(quantization.CalibrationDataReader):
        get_next = staticmethod(functools.partial(next, map(feed, samples), None))

    with tempfile.TemporaryDirectory() as folder:
        floats, result = Path(folder, "floats.onnx"), Path(folder, "quantized.onnx")
        torch.onnx.export(model, samples[0], floats, input_names=names, dynamo=False)
        if numbers.weight_bits == 4:
            options = {"block_size": numbers.block, "is_symmetric": True, "accuracy_level": 4}
            (blocks := MatMulNBitsQuantizer(onnx.load(floats), **options)).process()
            blocks.model.save_model_to_file(str(floats))
            quantization.quantize_dynamic(floats, result, ["Gather"])
        elif numbers.dynamic:
            quantization.quantize_dynamic(floats, result, per_channel=True)
        else:
            quantization.quantize_static(floats, result, Reader(), per_channel=True)
        options = onnxruntime.SessionOptions()
        # Without this, 8-bit products saturate on processors that have AVX2 and no VNNI.
        options.add_session_config_entry("session.x64quantprecision", "1")
        options.intra_op_num_threads = 1
        session, size = onnxruntime.InferenceSession(result, options), result.stat().st_size
    return size, lambda calls: [torch.tensor(session.run(None, feed(x))[0]) for x in calls], ""


def cell(lower, model, target, samples, score):
    given, later = samples
    started = time.perf_counter()
    try:
        size, answer, share = lower(model, fxmend.Target.parse(target), given)
        seconds = time.perf_counter() - started
        with torch.no_grad():
            pairs = list(zip((model(*x) for x in later), answer(later), strict=True))
    except (Failure, fxmend.FxmendError) as error:
        return f"fails: {str(error)[:70]!r}"
    figure = f"{sum(float(score(*pair)) for pair in pairs) / len(pairs):.4f}"
    if score is shared_probability:
        figure += (
            f" ({sum(bool(want.argmax() == got.argmax()) for want, got in pairs)}/{len(pairs)})"
        )
    return ", ".join(filter(None, (figure, f"{size / 1e6:.1f} MB", share, f"{seconds:.0f} s")))


if __name__ == "__main__":
    print(f"| model | target | measure | fxmend | no lifts | stock | ONNX Runtime |\n{'|---' * 7}|")
    for make in (resnet18, whisper_tiny_encoder, minilm, distilbert_sst2, dinov2_small, resnet50):
        if make.__name__ in sys.argv[1:] or not sys.argv[1:]:
            model, target, samples, score = make()
            unlifted = functools.partial(by_fxmend, mixed_precision=False)
            ways = by_fxmend, unlifted, by_stock, by_onnxruntime
            cells = (cell(how, model.eval(), target, samples, score) for how in ways)
            print("", make.__name__, target, score.__name__, *cells, "", sep=" | ", flush=True)
