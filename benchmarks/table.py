"""Results as text. All functions take the results of one device, keyed by (workload, engine)."""

from statistics import geometric_mean

from benchmarks.targets import TARGETS

BASELINE = "inductor"
TOP_KERNELS = 12

COLUMNS = {
    "call_us": ("call us", ",.1f"),
    "speed": ("x Inductor", ".2f"),
    "kernel_us": ("kernels us", ",.1f"),
    "launches": ("launches", ".0f"),
    "share": ("of floor", ".0%"),
    "peak_mb": ("peak MB", ",.0f"),
    "cold_s": ("cold s", ".1f"),
    "warm_s": ("warm s", ".1f"),
}


def problems(result):
    return [*result.get("mismatches", ()), *([result["error"]] if "error" in result else ())]


def report(results, device):
    machines = sorted({r["machine"] for r in results.values() if "machine" in r})
    sections = (
        [f"{device}: {'; '.join(machines)}"],
        _table(results),
        _means(results),
        _targets(results, device),
        _profiles(results),
        [f"FAILED {w}, {e}: {p}" for (w, e), r in results.items() for p in problems(r)[:5]],
    )
    return "\n\n".join(text for lines in sections if (text := "\n".join(lines)))


def _table(results):
    rows = {key: _with_derived(result, results) for key, result in results.items()}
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
        return "WRONG" if result.get("mismatches") else "FAILED"
    return "ok" if "mismatches" in result and result["engine"] != "eager" else ""


def _with_derived(result, results):
    row = dict(result)
    baseline = results.get((result["workload"], BASELINE), {})
    if "call_us" in row and "call_us" in baseline:
        row["speed"] = baseline["call_us"] / row["call_us"]
    if "floor_us" in row:
        row["share"] = row["floor_us"] / (row.get("kernel_us") or row["call_us"])
    return row


def _ratios(results, engine, figure, peer, peer_figure=None, peer_workload=None):
    """By workload. A wrong result has no figures that are worth comparing."""
    found = {}
    for (workload, name), ours in results.items():
        theirs = results.get((peer_workload or workload, peer), {}).get(peer_figure or figure)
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
        wanted = [
            w for w, engine in results if engine == "braze" and w in (target.workloads or [w])
        ]
        peer = (target.peer, target.peer_figure, target.peer_workload)
        found = _ratios(results, "braze", target.figure, *peer)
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
