"""What stands between a right program and the app that is to run it."""

from __future__ import annotations

from collections.abc import Iterable

from fxmend.diagnostics import Effect, Finding, Report
from fxmend.diagnostics.needs import is_older
from fxmend.runtime.pte.contents import ProgramFile
from fxmend.runtime.pte.needs import needs_of

OLDER_QNN = (
    "APP001",
    Effect.DEVICE_RISK,
    "The app's QNN is older than the one that compiled the program, and will refuse to load it.",
)
UNFIT_SPECS = (
    "APP002",
    Effect.DEVICE_RISK,
    "The given compiler specs disagree with the target, or ask for what the program lacks.",
)
SHARED_STATE = (
    "APP003",
    Effect.DEVICE_RISK,
    "Methods share state, and Android's Module and ExecuTorch's runners give each its own copy.",
)
NOT_FOR_JAVA = (
    "APP004",
    Effect.DEVICE_RISK,
    "Android's Java API cannot pass a bool, int16, uint16 or bfloat16 tensor, nor None.",
)
_FOR_SHARED_STATE = (
    "For those, lower with state_as_io=True (--state-as-io), and pass the state from call to call."
    " In C++, construct Module with share_memory_arenas=true; Python's runtime shares arenas by"
    " itself. Then load all methods before the first call, since loading one may reset the state."
)


def with_needs(
    report: Report, file: ProgramFile, app_qnn: str | None, misfits: Iterable[tuple[str, str]] = ()
) -> Report:
    """`misfits` are those of the compiler specs, each with its way out."""
    app, found = needs_of(file), [_finding(UNFIT_SPECS, *misfit) for misfit in misfits]
    if app_qnn and app.qnn_version and is_older(app_qnn, app.qnn_version):
        message = f"the app has QNN {app_qnn}, and QNN {app.qnn_version} compiled the program"
        way_out = (
            f"Ship QNN {app.qnn_version} or newer, or lower with QNN_SDK_ROOT at the app's SDK."
        )
        found.append(_finding(OLDER_QNN, message, way_out))
    if sharing := _methods_that_share_state(file):
        message = (
            f"{' and '.join(sharing)} share state, which is lost where each method has its own"
            " arenas, as in Android's Module and ExecuTorch's runners"
        )
        found.append(_finding(SHARED_STATE, message, _FOR_SHARED_STATE))
    if app.not_for_java:
        message = f"{', '.join(app.not_for_java)}, which Android's Java API cannot pass"
        way_out = "For a Java or Kotlin app, lower with java_types=True (--java-types)."
        found.append(_finding(NOT_FOR_JAVA, message, way_out))
    return report.model_copy(update={"app": app, "findings": (*report.findings, *found)})


def _methods_that_share_state(file: ProgramFile) -> list[str]:
    """Name the methods for which the memory plan has a buffer at the place of another method's."""
    holders: dict[tuple[str, int, int], list[str]] = {}
    for method in file.methods:
        for held in method.state if method.arenas > 1 else ():
            holders.setdefault((held.name, held.arena, held.offset), []).append(method.name)
    return list(dict.fromkeys(n for names in holders.values() if len(names) > 1 for n in names))


def _finding(kind: tuple[str, Effect, str], message: str, way_out: str) -> Finding:
    return Finding(code=kind[0], effect=kind[1], message=message, help=way_out, about=kind[2])
