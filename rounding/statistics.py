"""The statistics of each layer's inputs, from one pass over the samples and in bounded memory."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import Runner
from fxmend.rounding.generated_text import STEPS, generated_steps
from fxmend.rounding.products import Product, float_products
from fxmend.rounding.samples import RoundingSamples

# Errors are fed back within panels of so many columns, fewer where all the covariances together
# would have more values than the last figure.
_WIDEST_PANEL, _NARROWEST_PANEL, _COVARIANCE_VALUES = 1536, 64, 2**27
# A layer is fitted to about so many rows of inputs, and judged by about so many others.
_ROWS, _HELD_OUT_ROWS = 8192, 256
# A language model writes so many tokens for each input of its widest layer, within these bounds.
# One that is too large for the multiply-adds of the last figure writes the fewest.
_TOKENS_A_COLUMN, _FEWEST_TOKENS, _MOST_TOKENS, _WRITING_WORK = 4, 1024, 3072, 5 * 10**11
_FEWEST_ROWS, _ROWS_AT_A_TIME, _HELD_OUT_TEXT = 8, 128, 8


class InputStatistics:
    """Sums over the rows that one or more layers multiply, and some rows that are held out."""

    def __init__(self, product: Product, widest_panel: int) -> None:
        self.groups, self.columns = product.groups, product.columns // product.groups
        self.panels = math.ceil(self.columns / widest_panel)
        self.width = math.ceil(self.columns / self.panels)
        self.count = 0
        self.total, self.magnitude = torch.zeros(2, product.columns)
        """For each column, the sum of its values and that of their absolute values."""
        self.outer = torch.zeros(self.groups * self.panels, self.width, self.width)
        """The sum of the rows' outer products, for each panel of each group."""
        self.low = self.high = torch.zeros(())
        """The extremes of each channel."""
        self.held_out = torch.zeros(0, product.columns)
        self._pending: list[Tensor] = []

    @property
    def mean(self) -> Tensor:
        return self.total / max(1, self.count)

    def in_panels(self, rows: Tensor) -> Tensor:
        """Turn [groups, rows, columns] into [panels of all groups, columns of a panel, rows]."""
        padded = F.pad(rows.mT, (0, 0, 0, self.panels * self.width - self.columns))
        return padded.reshape(-1, self.width, rows.shape[1])

    def from_panels(self, panels: Tensor) -> Tensor:
        return panels.reshape(self.groups, -1, panels.shape[-1])[:, : self.columns].mT

    def by_group(self, rows: Tensor) -> Tensor:
        """Turn rows of inputs into [groups, rows, columns]."""
        return rows.view(len(rows), self.groups, self.columns).transpose(0, 1)

    def add(self, product: Product, x: Tensor, rows: Tensor, is_held_out: bool) -> None:
        if is_held_out:
            self.held_out = torch.cat([self.held_out, rows])
            return
        others = [axis for axis in range(-x.dim() - 1, 0) if axis != product.axis]
        self.low = self.low.minimum(x[None].amin(others).nan_to_num(0, 0, 0))
        self.high = self.high.maximum(x[None].amax(others).nan_to_num(0, 0, 0))
        self._pending.append(rows)
        if sum(map(len, self._pending)) >= _ROWS_AT_A_TIME:
            self.flush()

    def flush(self) -> None:
        if self._pending:
            rows, self._pending = torch.cat(self._pending), []
            panels = self.in_panels(self.by_group(rows))
            self.outer.baddbmm_(panels, panels.mT)
            self.total += rows.sum(0)
            self.magnitude += rows.abs().sum(0)
            self.count += len(rows)

    def divide(self, scales: Tensor) -> None:
        """Become the statistics of inputs whose channels are divided by `scales`."""
        by_column = scales.repeat_interleave(len(self.total) // len(scales))
        factors = self.in_panels(self.by_group(1 / by_column[None]))
        self.outer *= factors * factors.mT
        self.total, self.held_out = self.total / by_column, self.held_out / by_column
        self.magnitude = self.magnitude / by_column
        self.low, self.high = self.low / scales, self.high / scales


def input_statistics(
    draft: Draft, samples: RoundingSamples, is_brief: bool
) -> dict[Node, InputStatistics]:
    """Run the float graph, and give the statistics of each product that has seen enough rows."""
    products = draft.analysis(float_products)
    if not (samples.calls and products):
        return {}
    found, generator = _empty_statistics(draft), torch.Generator().manual_seed(0)
    feeds: dict[Node, dict[Any, Product]] = {}
    for node, product in products.items():
        feeds.setdefault(product.x, {})[_input_of(product), found[node]] = product

    def record(node: Node, x: Any, is_held_out: bool, most: float) -> Any:
        for (_, statistics), product in feeds.get(node, {}).items():
            if x.numel():
                rows = product.rows(x.detach(), math.ceil(most), generator)
                statistics.add(product, x.detach(), rows, is_held_out)
        return x

    runner, held_out = Runner(draft), samples.held_out
    for place, inputs in enumerate(samples.calls):
        most = _HELD_OUT_ROWS / len(held_out) if place in held_out else _ROWS / len(samples.calls)
        runner.observe = lambda node, x, how=(place in held_out, most): record(node, x, *how)  # type: ignore[misc]
        runner(inputs)
    tokens = _tokens_to_write(draft, 1 if is_brief else _TOKENS_A_COLUMN)
    for step in generated_steps(draft, samples.calls, tokens, feeds):
        for node, x in step.items():
            count = math.ceil(len(x) / _HELD_OUT_TEXT)
            record(node, x[:count], True, _HELD_OUT_ROWS / STEPS)
            record(node, x[count:], False, _ROWS / STEPS)
    for statistics in found.values():
        statistics.flush()
    return {
        node: each
        for node, each in found.items()
        if each.count >= _FEWEST_ROWS and len(each.held_out) and each.outer.sum().isfinite()
    }


def _input_of(product: Product) -> Node:
    """Linear layers with one input have the same rows. A convolution has windows of its own."""
    return product.x if product.axis == -1 else product.node


def _empty_statistics(draft: Draft) -> dict[Node, InputStatistics]:
    """The readers of one weight share their statistics, and so do weights with the same rows."""
    products = draft.analysis(float_products)
    readers: dict[Any, list[Product]] = {}
    for product in products.values():
        key = product.weight, product.is_transposed, product.groups
        readers.setdefault(key, []).append(product)
    alike: dict[frozenset[Node], list[Product]] = {}
    for group in readers.values():
        alike.setdefault(frozenset(map(_input_of, group)), []).extend(group)
    sizes = [group[0].columns for group in alike.values()]
    widest = _WIDEST_PANEL
    while widest > _NARROWEST_PANEL and sum(n * min(n, widest) for n in sizes) > _COVARIANCE_VALUES:
        widest //= 2
    made = ((group, InputStatistics(group[0], widest)) for group in alike.values())
    return {product.node: statistics for group, statistics in made for product in group}


def _tokens_to_write(draft: Draft, for_a_column: int) -> int:
    products = draft.analysis(float_products).values()
    affordable = _WRITING_WORK // sum(product.weight.meta["val"].numel() for product in products)
    useful = for_a_column * max(product.columns for product in products)
    return min(useful, _MOST_TOKENS, max(_FEWEST_TOKENS, affordable))
