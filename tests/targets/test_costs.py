"""The GPU's cost model, against stored timings of products that it was not fitted to."""

from pathlib import Path

from tools import fit_costs

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"


def test_the_manual_has_the_present_error():
    found = fit_costs.report([s for s in fit_costs.samples() if s.is_held_out], {})
    errors = (f"{found[name]:.0%}" for name in ("median error", "90th percentile"))
    picks = (f"{found[name]:.2f}" for name in ("pick/fastest", "pick/library"))
    assert f"| In the source | {' | '.join([*errors, *picks])} |" in PAGE.read_text()


def test_the_fit_recovers_from_a_wrong_constant(monkeypatch):
    few = list(fit_costs.samples())[:20]
    right = fit_costs.cost.STREAMING
    monkeypatch.setattr(fit_costs, "CONSTANTS", ["STREAMING"])
    monkeypatch.setattr(fit_costs.cost, "STREAMING", right / 3)
    assert 0.7 * right < fit_costs.fitted(few)["STREAMING"] < 1.3 * right
