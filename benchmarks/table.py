"""Results as text. All functions take the results of one machine, keyed by (workload, engine)."""

import math
from statistics import geometric_mean

from benchmarks import roofline
from benchmarks.starts import DEPTH
from benchmarks.targets import TARGETS

BASELINE = "inductor"
TOP_KERNELS = 12
WARM_TOLERANCE = 1e-3  # some library kernels add in no fixed order

COLUMNS = {
    "call_us": ("call us", ",.1f"),
    "spread": ("spread", ".1%"),
    "speed": ("x Inductor", ".2f"),
    "tokens_per_s": ("tokens/s", ",.0f"),
    "error_ratio": ("x eager's error", ".2f"),
    "kernel_us": ("kernels us", ",.1f"),
    "launches": ("launches", ".0f"),
    "share": ("of floor", ".0%"),
    "peak_mb": ("peak MB", ",.0f"),
    "cold_s": ("cold s", ".1f"),
    "cold_busy_s": ("processor", ".1f"),
    "above_s": ("above aot_eager", ".1f"),
    "cold_inside_s": ("in braze", ".1f"),
    "warm_s": ("warm s", ".1f"),
    "warm_busy_s": ("processor", ".1f"),
    "warm_inside_s": ("in braze", ".2f"),
    "imports_s": ("imports", ".1f"),
    "time_growth": ("x time", ".1f"),
    "memory_growth": ("x memory", ".1f"),
}


def problems(result):
    norms = zip(result.get("cold_norms", ()), result.get("warm_norms", ()), strict=False)
    drifts = [
        f"a norm of the results is {cold} when cold and {warm} when warm"
        for cold, warm in norms
        if not math.isclose(cold, warm, rel_tol=WARM_TOLERANCE)
    ]
    errors = [result["error"]] if "error" in result else []
    return [*result.get("mismatches", ()), *drifts, *errors]


def report(results):
    results = {key: with_derived(result, results) for key, result in results.items()}
    device = next(iter(results.values()))["device"]
    sections = (
        _table(results),
        _means(results),
        _targets(results, device),
        _profiles(results),
        [f"FAILED {w}, {e}: {p}" for (w, e), r in results.items() for p in problems(r)[:5]],
    )
    return "\n\n".join(text for lines in sections if (text := "\n".join(lines)))


def _table(rows):
    shown = {k: column for k, column in COLUMNS.items() if any(k in row for row in rows.values())}
    cells = [["workload", "engine", *(title for title, _ in shown.values()), "check"]]
    for key, row in rows.items():
        figures = [format(row[k], spec) if k in row else "" for k, (_, spec) in shown.items()]
        cells.append([*key, *figures, _verdict(row)])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        padded = (f"{cell:{'<' if k < 2 else '>'}{widths[k]}}" for k, cell in enumerate(line))
        yield "  ".join(padded).rstrip()


def _verdict(result):
    if problems(result):
        return "FAILED" if "error" in result else "WRONG"
    return "ok" if "mismatches" in result and result["engine"] != "eager" else ""


def with_derived(result, results):
    row = dict(result)
    baseline = results.get((result["workload"], BASELINE), {})
    if "call_us" in row and "call_us" in baseline:
        row["speed"] = baseline["call_us"] / row["call_us"]
    tracing = results.get((result["workload"], "aot_eager"), result)
    if "cold_s" in row and "cold_s" in tracing and tracing is not result:
        row["above_s"] = row["cold_s"] - tracing["cold_s"]
    if "counts" in row:
        row["floor_us"] = roofline.floor_us(row["counts"], row["peaks"])
    if "floor_us" in row and "call_us" in row:
        row["share"] = row["floor_us"] / (row.get("kernel_us") or row["call_us"])
    return row


def _ratios(results, engine, figure, peer, peer_figure=None, peer_workload=None):
    """By workload. A wrong result has no figures that are worth comparing."""
    found = {}
    for (workload, name), ours in results.items():
        peers = peer if isinstance(peer, tuple) else [peer]
        rows = (results.get((peer_workload or workload, each), {}) for each in peers)
        theirs = min(row.get(peer_figure or figure) or 0 for row in rows) if peer else 1
        if name == engine and ours.get(figure) and theirs and not problems(ours):
            found[workload] = ours[figure] / theirs
    return found


def _means(results):
    for engine in dict.fromkeys(engine for _, engine in results if engine != BASELINE):
        means = [
            f"{COLUMNS[figure][0].split()[0]} {geometric_mean(found.values()):.2f} ({len(found)})"
            for figure in ("call_us", "kernel_us", "peak_mb", "cold_s", "warm_s")
            if (found := _ratios(results, engine, figure, BASELINE))
        ]
        if means:
            yield f"{engine} / Inductor, geometric mean (of workloads): {', '.join(means)}"


def _targets(results, device):
    for target in TARGETS:
        measured = [w for w, engine in results if engine == target.engine]
        wanted = [w for w in measured if w in (target.workloads or set(measured) - {DEPTH})]
        peer = (target.peer, target.peer_figure, target.peer_workload)
        found = _ratios(results, target.engine, target.figure, *peer)
        ratios = {workload: found[workload] for workload in wanted if workload in found}
        if device not in target.devices or not ratios:
            continue
        value = target.combine(ratios.values())
        absent = [workload for workload in wanted if workload not in ratios]
        verdict = "missed" if value > target.limit else "unknown" if absent else "met"
        yield f"{verdict:8}{target.title}: {value:.2f}, at most {target.limit:.2f}"
        if over := [f"{w} {ratio:.2f}" for w, ratio in ratios.items() if ratio > target.limit]:
            yield f"{'':8}above that: {', '.join(over)}"
        if absent:
            yield f"{'':8}not measured: {', '.join(absent)}"


def _profiles(results):
    for (workload, engine), result in results.items():
        if kernels := result.get("kernels"):
            yield f"{workload}, {engine}:"
            for kernel in kernels[:TOP_KERNELS]:
                yield f"{kernel['us']:10,.1f} us {kernel['launches']:4.0f} x {kernel['name'][:100]}"
