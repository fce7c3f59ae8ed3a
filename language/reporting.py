"""Put the result of the runner's check into the report of a lowering."""

from __future__ import annotations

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
    return report.model_copy(update={"findings": findings, "verification": verification})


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
    try:
        return contract.check(lowered, seconds)
    except Failure as failure:
        return RunnerResult(failure=failure)
    except ToolchainError:
        raise
    except FxmendError as error:
        return RunnerResult(failure=Failure("execute", "exception", str(error)))


def _finding(contract: Contract, failure: Failure) -> Finding:
    finding = met(None, failure, status=Status.NOT_REPAIRED, help=_WAY_OUT)
    message = f"the program fails in {contract.runner}: {failure}"
    return finding.model_copy(update={"message": message})
