"""Every rule is held to the same account, on real ExecuTorch."""

import pytest
import torch

import fxmend
from fxmend import Effect
from fxmend._catalogue import all_rules
from support import db, on_stock, run, target_of

RULES = all_rules()
# Their effect is not one that lowering the witness on its own inputs can show in every process.
SHOWN_ELSEWHERE = {"INT007", "PRG002", "PRG015", "PRG016", "PRG017", "PRG018", "QNT004"}
# Their witness is one that the fix declines.
BEYOND_THE_FIX = {"PRG004"}
# Only the module shows them.
LOST_IN_EXPORT = {"PRG015", "PRG016"}

WITNESSED = [rule for rule in RULES if rule.witness and rule.scope.covers(target_of(rule))]


def test_codes_are_unique_and_rules_are_documented():
    assert len({rule.code for rule in RULES}) == len(RULES)
    for rule in RULES:
        assert type(rule).__doc__, rule.code
        unseen = rule.effect is Effect.DEVICE_RISK
        assert rule.witness or unseen or "makes no finding" in rule.documentation, rule.code


ON_VULKAN = [rule for rule in WITNESSED if rule.scope.backends == ("vulkan",)]


@pytest.mark.parametrize("rule", ON_VULKAN, ids=lambda rule: rule.code)
def test_a_vulkan_rule_fires_and_its_fix_equals_eager_and_lowers(rule):
    model, inputs = rule.witness.build()
    repaired = fxmend.repair(model, inputs, "vulkan")
    assert {f.effect for f in repaired.report.findings if f.code == rule.code} == {rule.effect}
    assert repaired.report.ok == rule.has_fix
    assert db(run(model, inputs), run(repaired.program.module(), inputs)) >= 100
    assert fxmend.lower(model, inputs, "vulkan", verify=False, budget=0).report.ok


@pytest.mark.parametrize(
    "rule",
    [pytest.param(r, id=r.code, marks=[pytest.mark.vulkan] * (r in ON_VULKAN)) for r in WITNESSED],
)
def test_witness(rule):
    (model, inputs), target = rule.witness.build(), target_of(rule)
    program = torch.export.export(model, inputs, dynamic_shapes=rule.witness.dynamic_shapes)

    given = model if rule.code in LOST_IN_EXPORT else program
    repaired = fxmend.repair(given, inputs, target=target)
    effects = {f.effect for f in repaired.report.findings if f.code == rule.code}
    assert effects == {rule.effect}
    # Stock is right on a slow spelling. tests/cost shows what it costs.
    if rule.code not in SHOWN_ELSEWHERE and rule.effect is not Effect.SLOW:
        stock = on_stock(program, inputs, target)
        assert stock.effect is rule.effect, f"upstream may have mended this: {stock.detail}"

    standing = [finding for finding in repaired.report.findings if finding.stands]
    if not rule.has_fix or rule.code in BEYOND_THE_FIX:
        assert [finding.code for finding in standing] == [rule.code]
        return
    left_to_cpu = "ARI007" if rule.code == "INT007" else "OPS003"
    assert [f for f in standing if f.code != left_to_cpu] == []
    least = 60 if rule.exact else 30
    assert db(run(model, inputs), run(repaired.program.module(), inputs)) >= least
    again = fxmend.repair(repaired.program, inputs, target=target)
    assert again.program.graph_module.code == repaired.program.graph_module.code


def marks_of(rule):
    """Unmodified ExecuTorch takes seconds for each, so CI lowers those of the named passes."""
    if rule in ON_VULKAN:
        return pytest.mark.vulkan
    return () if rule.code.startswith(("COL", "LAY", "QDQ")) else pytest.mark.exhaustive


FIXED = [r for r in WITNESSED if r.has_fix and r.code not in BEYOND_THE_FIX]


@pytest.mark.parametrize("rule", [pytest.param(r, id=r.code, marks=marks_of(r)) for r in FIXED])
def test_the_repaired_witness_is_right_on_unmodified_executorch(rule):
    (model, inputs), target = rule.witness.build(), target_of(rule)
    program = torch.export.export(model, inputs, dynamic_shapes=rule.witness.dynamic_shapes)
    after = on_stock(fxmend.repair(program, inputs, target=target).program, inputs, target)
    may_fall_back = rule.effect is not Effect.CPU_FALLBACK and "CPU" in rule.remedy
    allowed = (None, Effect.CPU_FALLBACK) if may_fall_back or target.backend != "qnn" else (None,)
    assert after.effect in allowed, after.detail
