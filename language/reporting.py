"""Put the result of the runner's check into the report of a lowering."""

from __future__ import annotations

import time

from fxmend.diagnostics import Finding, FxmendError, Report, Status, ToolchainError
from fxmend.diagnostics.report import RunnerCheck
from fxmend.language.agreement import RunnerResult
from fxmend.language.contract import Contract
from fxmend.lowering import Lowered
from fxmend.lowering.backends.backend import backend_of
from fxmend.lowering.recovery.findings import met
from fxmend.lowering.stages.settings import Settings
from fxmend.lowering.worker.failure import Failure

# An emulator takes seconds for each token of a model with a hundred million parameters.
_LEAST_SECONDS, _PARAMETERS_A_SECOND = 300, 2e6
# On a CPU that is enough for the whole check, which is worth overrunning the budget for.
_SECONDS_PAST_THE_BUDGET = 60
_WAY_OUT = (
    "Leave the runner's metadata and the types of the inputs as fxmend makes them. On a quantized"
    " target, give samples like the app's prompts, or use a wider precision."
)


def with_runner_check(contract: Contract, lowered: Lowered, settings: Settings) -> Report:
    """Give the program's report, in which a failure in the runner stands as a finding."""
    report, result = lowered.report, _result(contract, lowered, settings)
    findings, verification = report.findings, report.verification
    if result.failure:
        findings = (_finding(contract, result.failure), *findings)
    if verification:
        check = RunnerCheck(
            runner=contract.runner,
            why_not=result.why_not,
            conversations=result.conversations,
            tokens=result.tokens,
            same_tokens=result.same_tokens,
        )
        verification = verification.model_copy(update={"runner": check})
    undone = [f"the check in {contract.runner}, since {result.why_not}"] if result.is_undone else []
    update = {"findings": findings, "verification": verification}
    return report.model_copy(update={**update, "undone": (*report.undone, *undone)})


def _result(contract: Contract, lowered: Lowered, settings: Settings) -> RunnerResult:
    if not lowered.report.verified:
        return RunnerResult(why_not="the program was not executed")
    # The runner is this machine's, whichever device verified the program.
    if why_not := backend_of(settings.target).executor.why_not:
        return RunnerResult(why_not=why_not)
    if settings.progress:
        settings.progress("generating as the app's runner does")
    work = contract.model.num_parameters() * contract.max_length
    seconds = settings.timeout or _LEAST_SECONDS + work / _PARAMETERS_A_SECOND
    left = max(settings.started + settings.budget - time.monotonic(), _SECONDS_PAST_THE_BUDGET)
    try:
        return contract.check(lowered, min(seconds, left))
    except Failure as failure:
        if failure.kind == "hang" and left < seconds:
            why = f"the call used up its budget of {settings.budget:g} s"
            return RunnerResult(why_not=why, is_undone=True)
        return RunnerResult(failure=failure)
    except ToolchainError:
        raise
    except FxmendError as error:
        return RunnerResult(failure=Failure("execute", "exception", str(error)))


def _finding(contract: Contract, failure: Failure) -> Finding:
    finding = met(None, failure, status=Status.NOT_REPAIRED, help=_WAY_OUT)
    message = f"the program fails in {contract.runner}: {failure}"
    return finding.model_copy(update={"message": message})
