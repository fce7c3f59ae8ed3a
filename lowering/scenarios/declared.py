"""All that one method is calibrated and checked on, as one value."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fxmend.lowering.scenarios.announced import announced_coverage
from fxmend.lowering.scenarios.eager import ModelSession
from fxmend.lowering.scenarios.given import Split, users_samples
from fxmend.lowering.scenarios.probes import integer_probes
from fxmend.lowering.scenarios.samples import Coverage, Sample, Samples, has_state
from fxmend.lowering.scenarios.sizes import Shapes, size_coverage
from fxmend.lowering.scenarios.streams import Later, later_calls, varied_calls
from fxmend.lowering.scenarios.values import made_up_samples
from fxmend.passes.graph.capture import Model
from fxmend.passes.graph.domain import Domain, Inputs, Run
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.tensors import is_float_tensor


@dataclass(frozen=True)
class Scenarios:
    """The user's samples, and those that were made of them to cover the declared domain."""

    given: Samples
    coverage: Coverage
    domain: Domain

    @property
    def samples(self) -> list[Sample]:
        """Those that are simulated. The example comes last, where it is listed by itself."""
        return [*self.coverage.samples, *self.given]

    def for_rules(self, model: Model) -> Model:
        return dataclasses.replace(model, domain=self.domain)

    def for_calibration(self, model: Model) -> Model:
        """`model` without the samples that are held out."""
        calls = tuple(sample.inputs for sample in self.given if sample.calibrated)
        return dataclasses.replace(model, calibration=calls, domain=self.domain)


@dataclass(frozen=True)
class Declaration:
    """What the user declared of one method, from which its scenarios are made."""

    draft: Draft
    method: str
    model: ModelSession
    calibrates: bool
    """Whether activations get fixed ranges from the samples."""
    has_ranges: bool
    """Whether the program is quantized, so that values beyond the samples' are clipped."""
    fits_ranges: bool
    """Whether those ranges are still to be chosen, so that they can make room for rare values."""
    executable_calls: int
    """How long a run on the program may be."""
    largest: Shapes | None = None
    """The largest inputs that a given program takes."""
    after_others: Callable[[Sequence[Inputs]], Later] = lambda _: Later()
    """These calls at the later state of the methods that write what this one only reads."""

    def scenarios(self, split: Split = Split()) -> Scenarios:  # noqa: B008
        draft, given = self.draft, users_samples(self.draft, self.calibrates, split)
        calls = self._to_build_on(given)
        later = later_calls(draft, self.method, self._to_repeat(calls), self.executable_calls)
        others = self.after_others(calls)
        parts = [
            size_coverage(draft, self.model, calls, self.largest),
            later.coverage,
            varied_calls(draft, calls, self.fits_ranges) if self.has_ranges else Coverage(),
            others.coverage,
            *announced_coverage(draft, calls),
            Coverage(probes=list(integer_probes(draft, large=not self.has_ranges))),
        ]
        coverage = Coverage(
            *(
                tuple(item for part in parts for item in getattr(part, field.name))
                for field in dataclasses.fields(Coverage)
            )
        )
        runs = tuple(Run((sample.inputs,), sample.state) for sample in coverage.samples)
        drift = later.drift or others.drift
        # What does not grow with the state may still come nearer to a limit, as a mean does.
        runs += drift[1:] if drift else ()
        return Scenarios(given, coverage, Domain(runs, later.memory, drift))

    def _to_build_on(self, given: Samples) -> list[Inputs]:
        """The calibration samples that are not held out, or else what stands for them."""
        model = self.draft.model
        if model.calibration:
            return [sample.inputs for sample in given if sample.calibrated]
        return list(() if self.calibrates else model.validation) or [model.inputs or ()]

    def _to_repeat(self, calls: list[Inputs]) -> list[Inputs]:
        """One example may be zeros, which would move no state."""
        if len(calls) > 1 or self.has_ranges or not has_state(self.draft):
            return calls
        made_up, _ = made_up_samples(self.draft, quantized=False)
        return calls + [
            tuple(new if is_float_tensor(old) else old for old, new in pairs)
            for pairs in (zip(calls[0], sample.inputs, strict=True) for sample in made_up)
        ]
