"""One small pretrained model, whose outliers no random weights have."""

import torch
from transformers import AutoModel, AutoTokenizer

import fxmend
from support import module, run

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "The ferry was late again.",
    "What a delightful little restaurant that was!",
    "Wake me at six.",
    "Glaciers carve valleys over many centuries.",
]


def test_minilm_keeps_its_embeddings_in_under_a_third_of_the_bytes():
    bert = AutoModel.from_pretrained(NAME, add_pooling_layer=False, num_hidden_layers=3)
    model = module(lambda m, ids, mask: m.bert(ids, mask).last_hidden_state[:, 0], bert=bert)
    batch = AutoTokenizer.from_pretrained(NAME)(TEXTS, padding=True, return_tensors="pt")
    *given, later = zip(batch.input_ids.split(1), batch.attention_mask.split(1), strict=True)
    lowered = fxmend.lower(model, given[0], "xnnpack:8da8w", calibration=given)
    assert lowered.report.ok
    assert len(lowered.buffer) < 0.3 * sum(4 * p.numel() for p in model.parameters())
    assert torch.cosine_similarity(run(model, later), lowered.run(*later)) > 0.995
