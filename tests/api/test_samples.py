"""Samples as people hold them give the calls that clean ones do."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils.data import DataLoader, Dataset, TensorDataset

import fxmend
from fxmend import InputError
from fxmend.passes.graph.capture import capture

ROWS, LABELS = torch.arange(72.0).view(6, 3, 4), torch.arange(6)


class Labelled(Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, place):
        return ROWS[place], int(LABELS[place])


class Masked(nn.Module):
    def forward(self, ids, mask, types=None):
        return ids * mask


HELD = {
    "data set": Labelled(),
    **{f"batches of {n}": DataLoader(Labelled(), n) for n in (1, 2, 4, 8)},
    "unlabelled": DataLoader(ROWS, 4),
    "label first": DataLoader(TensorDataset(LABELS, ROWS), 4),
    "by name": DataLoader([{"input": row, "label": 1, "file": "a.png"} for row in ROWS], 5),
    "other names": {"images": ROWS.numpy(), "labels": LABELS.numpy()},
    "tensor": ROWS,
    "float64": ROWS.double(),
    "array": ROWS.numpy().astype(">f8"),
    "reversed view": ROWS.flip(0).numpy()[::-1],
    "arrays": [(row.numpy(), 0) for row in ROWS],
    "lists": [{"input": row.tolist()} for row in ROWS],
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("held", HELD)
def test_each_form_gives_the_same_calls(held, batch):
    program = torch.export.export(nn.ReLU(), (ROWS[:batch],))
    calls = capture(program, calibration=HELD[held]).calibration
    torch.testing.assert_close(calls, tuple((each,) for each in ROWS.split(batch)), rtol=0, atol=0)


def test_a_batch_past_a_dynamic_one_is_cut():
    shapes = ({0: Dim("n", max=4)},)
    model = capture(nn.ReLU(), ROWS[:2], None, shapes, [ROWS[:3], ROWS])
    assert [len(x) for (x,) in model.calibration] == [3, 2, 2, 2]


def test_rows_that_fill_no_call_are_a_note():
    report = fxmend.diagnose(nn.ReLU(), ROWS[:4], "xnnpack", calibration=DataLoader(Labelled(), 4))
    assert report.notes == (
        "Calibration sample 2 ends in a batch of 2, which is left out: a call takes 4.",
    )


def test_several_inputs_keep_their_rows_together():
    ids, masks = torch.arange(12).view(4, 3), torch.ones(4, 3, dtype=torch.int32)
    batches = {"mask": masks, "labels": LABELS[:4], "ids": ids}
    for data in (batches, DataLoader(TensorDataset(ids, masks, LABELS[:4]), 3)):
        calls = capture(Masked(), (ids[:1], ids[:1] + 1), calibration=data).calibration
        torch.testing.assert_close(calls[3], (ids[3:], masks[3:].long()))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TensorDataset(ROWS, ROWS + 1), "could be an input or a label"),
        ({"noisy": ROWS, "clean": ROWS}, "could be an input or a label"),
        (ROWS.byte(), "uint8"),
        (ROWS.mT, "does not fit"),
        (ROWS[:1], "has 1 row"),
    ],
)
def test_what_is_ambiguous_or_unfit_is_named(data, cause):
    with pytest.raises(InputError, match=cause):
        capture(torch.export.export(nn.ReLU(), (ROWS[:2],)), calibration=data)


def test_a_parameter_that_the_example_lacks_is_no_label():
    ids = torch.ones(1, 3)
    with pytest.raises(InputError, match="'types' is unknown"):
        capture(Masked(), (ids, ids + 1), calibration=[{"ids": ids, "mask": ids, "types": ids}])


def test_arrays_serve_as_the_example_and_as_inputs_and_a_loader_verifies():
    model, array = nn.Linear(4, 2).eval(), np.random.default_rng(0).normal(size=(1, 3, 4))
    lowered = fxmend.lower(model, array, "portable")
    torch.testing.assert_close(lowered.run(array), model(torch.tensor(array).float()))
    report = fxmend.verify(model, lowered.buffer, DataLoader(Labelled(), 4))
    assert report.ok and report.verification.executed_samples >= len(ROWS)
