"""Checkpoints by name, with samples from files of media. These are tiny, and lie in folders."""

import json

import numpy as np
import pytest
import soundfile
import timm
import torch
import transformers
from PIL import Image
from typer.testing import CliRunner

import fxmend
from fxmend import InputError
from fxmend.cli import app
from fxmend.hub.arguments import Resolved

SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}


def resolved(name, samples):
    return Resolved(name, {"inputs": None, "calibration": samples}).arguments["calibration"]


@pytest.fixture
def photos(tmp_path):
    """As a phone and a file manager leave them: in subfolders, turned, grey, with strays."""
    (folder := tmp_path / "photos" / "cats").mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8)
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(pixels).save(folder / "a.png")
    Image.fromarray(np.rot90(pixels)).save(folder / "b.PNG", exif=turned)
    Image.fromarray(pixels[..., 0]).save(folder / "c.jpg")
    (folder / "._a.png").write_text("a resource fork")
    (folder / "notes.txt").write_text("cats")
    return folder.parent


@pytest.fixture
def resnet(tmp_path):
    options = {"num_classes": 3, "channels": [8] * 4}
    model = timm.create_model(
        "test_resnet", pretrained_cfg_overlay={"input_size": (3, 32, 32)}, **options
    )
    timm.models._hub.save_for_hf(model, tmp_path / "resnet", model_args=options)
    return f"timm:{tmp_path / 'resnet'}"


def test_timm_lowers_in_8_bits_from_a_folder_of_images(resnet, photos, tmp_path):
    (upright,), (turned,), (grey,) = resolved(resnet, photos)
    assert torch.equal(upright, turned) and grey.shape == (1, 3, 32, 32)
    line = [
        "lower",
        resnet,
        "-t",
        "xnnpack:int8",
        "--calibration",
        photos,
        "-o",
        tmp_path / "m.pte",
    ]
    result = CliRunner().invoke(app, list(map(str, line)), catch_exceptions=False)
    assert result.exit_code == 0 and "By top-1 agreement" in result.stdout, result.output
    assert "mean" in json.loads((tmp_path / "m.preprocessor_config.json").read_text())


def test_a_text_model_takes_a_file_of_lines(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    transformers.BertTokenizer(vocab={w: n for n, w in enumerate(words)}).save_pretrained(tmp_path)
    config = transformers.BertConfig(vocab_size=len(words), **SMALL)
    transformers.BertForSequenceClassification(config).bfloat16().save_pretrained(tmp_path)
    (texts := tmp_path / "texts.txt").write_bytes(b"\xef\xbb\xbfgood film\r\n\r\nbad\tfilm\r\n")
    name = f"hf:{tmp_path}"
    torch.testing.assert_close(resolved(name, texts), resolved(name, ["good film", "bad\tfilm"]))

    lowered = fxmend.lower(name, target="portable")
    (method,) = lowered.report.app.methods
    assert method.input_names == ("input_ids", "attention_mask", "token_type_ids")
    assert method.output_names == ("logits",) and "stood in" in " ".join(lowered.report.notes)
    assert lowered.report.ok and fxmend.verify(name, lowered.buffer, texts).ok


def test_sounds_become_one_channel_at_the_models_rate(tmp_path, photos):
    convolutions = {"conv_dim": (8,), "conv_stride": (160,), "conv_kernel": (160,)}
    config = transformers.Wav2Vec2Config(**SMALL, **convolutions, num_conv_pos_embedding_groups=2)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    (folder := tmp_path / "sounds").mkdir()
    for name, rate, channels in (("a.wav", 16_000, 1), ("b.flac", 44_100, 2)):
        tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate // 2) / rate)
        soundfile.write(folder / name, np.tile(tone[:, None], channels), rate)
    (plain,), (resampled,) = resolved(f"hf:{tmp_path}", folder)
    assert plain.shape == (1, 16_000) and torch.cosine_similarity(plain, resampled) > 0.999
    with pytest.raises(InputError, match="no real sounds"):
        fxmend.lower(f"hf:{tmp_path}", target="xnnpack:int8")
    with pytest.raises(InputError, match="takes sounds, and the folder"):
        resolved(f"hf:{tmp_path}", photos)


def test_photographs_stand_in_and_bad_names_and_files_are_named(resnet, photos):
    assert len(resolved(resnet, None)) == 16
    with pytest.raises(InputError, match="Cannot load timm:no_such_model"):
        fxmend.diagnose("timm:no_such_model", target="xnnpack")
    (photos / "broken.jpg").write_text("no image")
    with pytest.raises(InputError, match=r"Cannot read images from .*broken\.jpg"):
        resolved(resnet, photos)
