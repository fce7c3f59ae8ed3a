"""Small models that ExecuTorch 1.6 gets wrong, and that no rule of fxmend 7d94711 foresees."""

import torch
import torch.nn.functional as F
from torch import nn

from cases._model import Model


def threshold_for_each_column():
    """A comparison's operands differ in rank, and the longer one is channels-last."""

    def forward(m, x, level):
        y = m.conv(x)
        return y * (y > level)

    return Model(forward, conv=nn.Conv2d(2, 6, 1)), (torch.randn(1, 2, 6, 9), torch.randn(9) / 3)


def norm_with_a_gate():
    """RecomposeRmsNorm does not check that what is scaled is what was squared."""

    def forward(m, x, z):
        return m.gain * (x * z.tanh() * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5))

    model = Model(forward, gain=nn.Parameter(torch.rand(12) + 0.5))
    return model, (torch.randn(1, 3, 12), torch.randn(1, 3, 12))


def mish_of_large_values():
    """The decomposition's exp overflows fp16."""
    return Model(lambda m, x: F.mish(x)), (torch.linspace(-18, 18, 60).view(3, 20),)


def rows_into_a_wide_table():
    """Quantized, the result gets the range of the new rows alone."""

    def forward(m, x, table, at):
        return table.index_put((at,), m.fc(x))

    inputs = torch.randn(1, 6), torch.randn(9, 6) * 8, torch.tensor([4])
    return Model(forward, fc=nn.Linear(6, 6)), inputs


def votes_added_to_bins():
    """`index_put` with `accumulate`, and a repeated index."""

    def forward(m, x, at):
        return torch.zeros(3, 6).index_put((at,), m.fc(x).sigmoid(), accumulate=True)

    return Model(forward, fc=nn.Linear(5, 6)), (torch.randn(6, 5), torch.tensor([1, 1, 0, 1, 2, 1]))


def one_head_on_two_levels():
    """The derived scale of a shared convolution's bias fits only its first use."""
    model = Model(lambda m, a, b: (m.head(a), m.head(b)), head=nn.Conv2d(4, 2, 1))
    return model, (torch.randn(1, 4, 8, 8) / 10, torch.randn(1, 4, 4, 4) * 3)


def fresh_buffer_in_a_product():
    """A buffer is overwritten, and then is an operand of a matmul."""
    model = Model(lambda m, x: x @ m.last.copy_(x * 2).T, last=nn.Buffer(torch.zeros(3, 6)))
    return model, (torch.randn(3, 6),)


def scaled_addmm():
    """XNNPACK ignores `alpha` and `beta`."""
    parts = {"w": nn.Parameter(torch.randn(6, 5)), "b": nn.Parameter(torch.randn(5))}
    return Model(lambda m, x: torch.addmm(m.b, x, m.w, alpha=0.25), **parts), (torch.randn(3, 6),)


def position_of_the_least():
    """A reduction to an index over all axes, which keeps them."""
    return Model(lambda m, x: torch.argmax(-x, keepdim=True)), (torch.randn(2, 3, 5),)
