import torch

import fxmend


class Totals(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.nn.Buffer(torch.ones(4))

    def forward(self, x):
        return self.total.add_(x) * 1


model, x = Totals().eval(), torch.ones(4)
lowered = fxmend.lower(model, x, "xnnpack")
with lowered.session() as session:
    assert [session.run(x)[0], session.run(x)[0]] == [2, 3]
    session.reset()
    assert session.run(x)[0] == 2

layer, length = torch.nn.Linear(8, 8).eval(), torch.export.Dim("length", max=16)
options = {"dynamic_shapes": ({1: length},), "buckets": [4, 16], "padding": 0}
lowered = fxmend.lower(layer, torch.randn(1, 6, 8), "qnn:SM8650:fp16", **options)
assert lowered.report.ok and lowered.run(torch.randn(1, 11, 8)).shape == (1, 11, 8)

from transformers import AutoModelForCausalLM, LlamaConfig

sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
llama = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes))
texts = [[1, 9, 4, 7, 21, 30]]  # token ids to calibrate and check on
language = fxmend.LanguageModel(llama.eval(), texts, max_length=16, prefill_length=4)
lowered = fxmend.lower(language, target="portable")
assert language.generate(lowered, [1, 5, 8], max_new_tokens=4)
