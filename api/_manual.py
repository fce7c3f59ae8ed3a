"""The documentation of each finding code, made from the rule classes."""

from __future__ import annotations

from pydantic import BaseModel

from fxmend._catalogue import all_rules, own_preconditions, unknown_code
from fxmend.diagnostics import Effect, Target
from fxmend.lowering.recovery.findings import MET
from fxmend.lowering.report.shipping import NOT_FOR_JAVA, OLDER_QNN, SHARED_STATE, UNFIT_SPECS
from fxmend.passes.checking.pipeline import BROKEN_POSTCONDITION, DECLINED_TRANSFORM
from fxmend.passes.checking.rule import Rule, Scope
from fxmend.troubleshooting.forecast import FORESEEN_LOSS


class RuleEntry(BaseModel, frozen=True):
    code: str
    name: str
    effect: Effect
    documentation: str
    scope: str
    operators: tuple[str, ...] = ()
    fix: str | None = None
    exact: bool = True
    help: str = ""

    @property
    def summary(self) -> str:
        return " ".join(self.documentation.partition("\n\n")[0].split())

    def page(self) -> str:
        """Markdown that reads as plain text too."""
        kind = "exact" if self.exact else "approximate"
        facts = {
            "Effect": self.effect.value,
            "Scope": self.scope,
            "Operators": ", ".join(f"`{name}`" for name in self.operators),
            "Fix": self.fix and f"`fxmend repair` {self.fix} ({kind}).",
            "Otherwise" if self.fix else "What to do": self.help,
        }
        listed = "\n".join(f"- {label}: {fact}" for label, fact in facts.items() if fact)
        return f"## {self.code} {self.name}\n\n{self.documentation}\n\n{listed}\n"


def entries(target: Target | None = None) -> list[RuleEntry]:
    known = (*all_rules(), *own_preconditions())
    chosen = [rule for rule in known if target is None or rule.scope.covers(target)]
    return sorted(map(_entry, chosen), key=lambda entry: entry.code)


def met_entries() -> list[RuleEntry]:
    """The codes that name no rule."""
    described = {**MET, "declined": DECLINED_TRANSFORM, "foreseen loss": FORESEEN_LOSS}
    described |= {"broken postcondition": BROKEN_POSTCONDITION}
    described |= {"older QNN": OLDER_QNN, "unfit specs": UNFIT_SPECS, "shared state": SHARED_STATE}
    described |= {"not for Java": NOT_FOR_JAVA}
    return [
        RuleEntry(code=code, name=kind, effect=effect, documentation=text, scope="every target")
        for kind, (code, effect, text) in described.items()
    ]


def entry_of(code: str) -> RuleEntry:
    known = {entry.code: entry for entry in (*entries(), *met_entries())}
    if code.upper() not in known:
        raise unknown_code(code, known)
    return known[code.upper()]


def _entry(rule: Rule) -> RuleEntry:
    own_help = rule.help != Rule.model_fields["help"].default
    return RuleEntry(
        code=rule.code,
        name=type(rule).__name__,
        effect=rule.effect,
        documentation=rule.documentation,
        scope=_described(rule.scope),
        operators=tuple(sorted(getattr(op, "__name__", op) for op in rule.ops)),
        fix=rule.remedy if rule.has_fix else None,
        exact=rule.exact,
        help=rule.help if own_help or not rule.has_fix else "",
    )


def _described(scope: Scope) -> str:
    parts = (
        ", ".join(scope.backends or ("every backend",)),
        scope.precisions and ", ".join(scope.precisions),
        scope.quantized is not None and ("quantized" if scope.quantized else "float"),
        scope.activation_bits and f"{scope.activation_bits}-bit activations",
        scope.since and f"from ExecuTorch {scope.since}",
        scope.until and f"before ExecuTorch {scope.until}",
    )
    return "; ".join(part for part in parts if isinstance(part, str))
