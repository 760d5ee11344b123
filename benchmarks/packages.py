"""Packages beside AOTInductor's: the time to make one, to load it and to call it.

    python -m benchmarks.packages [MODEL ...] [--device cpu] [--engines braze]

Each step is a new process with empty caches, and loading has an empty PATH.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.accuracy import mismatches
from benchmarks.calls import WIDER
from benchmarks.exported import MODELS
from benchmarks.processes import CACHES, ROOT
from benchmarks.workloads import dtype_on

FILES = {"braze": "model.braze", "aotinductor": "model.pt2"}
FASTER_TO_PACKAGE = 3
SECONDS_TO_LOAD = 0.3  # beyond reading the weights
ROUNDS = 9
ROUND_SECONDS = 0.15


def _wait(device):
    if device == "cuda":
        torch.cuda.synchronize()


def _cpu_seconds():
    """Of this process and all that it started, whether they have ended or not."""
    ticks = 0
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            fields = stat.read_text().rpartition(")")[2].split()
        except OSError:
            continue
        if int(fields[3]) == os.getsid(0) and int(stat.parent.name) != os.getpid():
            ticks += sum(map(int, fields[11:15]))
    own = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return ticks / os.sysconf("SC_CLK_TCK") + sum(use.ru_utime + use.ru_stime for use in own)


def _load(engine, folder):
    if engine == "aotinductor":
        return torch._inductor.aoti_load_package(str(folder / FILES[engine]))
    import braze

    return braze.load(folder / FILES[engine])


def expect(name, device, folder):
    """Saves the calls, and what eager makes of them in the model's dtype and in a wider one."""
    results = []
    for wide in (False, True):
        model = MODELS[name](device)
        for x in (*model.module.parameters(), *model.module.buffers()) if wide else ():
            x.data = x.data.to(WIDER.get(x.dtype, x.dtype))
        calls = [
            {key: x.to(WIDER.get(x.dtype, x.dtype)) if wide else x for key, x in call.items()}
            for call in model.calls
        ]
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            results.append({f"call {k}": model.module(**call) for k, call in enumerate(calls)})
    torch.save((model.calls, *results), folder / "expected.pt")
    return {}


def package(name, device, folder, engine):
    """Exporting is the same for both, and is not counted."""
    program, path = MODELS[name](device).export(), folder / FILES[engine]
    start, cpu = time.perf_counter(), _cpu_seconds()
    if engine == "braze":
        import braze

        braze.package(program, path)
    else:
        torch._inductor.aoti_compile_and_package(program, package_path=str(path))
    return {"package_s": time.perf_counter() - start, "package_cpu_s": _cpu_seconds() - cpu}


def load(name, device, folder, engine):
    """Loading includes importing braze. Reading is of the file's bytes, to the device."""
    calls, eager, exact = torch.load(folder / "expected.pt")
    path = folder / FILES[engine]
    start = time.perf_counter()
    with path.open("rb", buffering=0) as file:
        file.readinto((data := torch.empty(path.stat().st_size, dtype=torch.uint8)).numpy())
    data.to(device)
    _wait(device)
    read = time.perf_counter()
    del data
    began = time.perf_counter()
    model = _load(engine, folder)
    _wait(device)
    found = {"read_s": read - start, "load_s": time.perf_counter() - began}
    got = {f"call {k}": model(**call) for k, call in enumerate(calls)}
    return found | {"mismatches": list(mismatches(got, eager, exact, dtype_on(device)))}


def call(name, device, folder, *engines):
    """Microseconds for each, as the median of interleaved rounds."""
    from braze.backend import braze

    model = MODELS[name](device)
    runs = {engine: _load(engine, folder) for engine in engines}
    runs |= {"eager": model.module, "torch.compile": torch.compile(model.module, backend=braze)}
    for each in model.calls if model.dynamic else ():
        for key, x in each.items():
            torch._dynamo.maybe_mark_dynamic(x, list(model.dynamic[key]))

    def seconds(run, count):
        _wait(device)
        start = time.perf_counter()
        for _ in range(count):
            run(**model.calls[-1])
        _wait(device)
        return (time.perf_counter() - start) / count

    with torch.no_grad():
        for run in runs.values():
            seconds(run, 5)
        counts = {key: max(1, round(ROUND_SECONDS / seconds(run, 2))) for key, run in runs.items()}
        rounds = [{key: seconds(runs[key], n) for key, n in counts.items()} for _ in range(ROUNDS)]
    return {key: statistics.median(each[key] for each in rounds) * 1e6 for key in runs}


def in_new_process(step, name, device, folder, *engines):
    with tempfile.TemporaryDirectory() as caches:
        variables = os.environ | dict.fromkeys(CACHES, caches)
        if step is load and engines == ("braze",):
            variables["PATH"] = ""
        words = json.dumps([step.__name__, name, device, str(folder), *engines])
        command = [sys.executable, "-m", "benchmarks.packages", "--step", words]
        output = subprocess.check_output(command, cwd=ROOT, env=variables, start_new_session=True)
    return json.loads(output.splitlines()[-1])


def measure(name, device, engines):
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(expect, name, device, folder)
        found = {
            engine: in_new_process(package, name, device, folder, engine)
            | in_new_process(load, name, device, folder, engine)
            for engine in engines
        }
        return found, in_new_process(call, name, device, folder, *engines)


def report(name, found, calls):
    """Prints the figures and the targets. True if all results were eager's."""
    for engine, x in found.items():
        print(
            f"{name}, {engine}: packaged in {x['package_s']:.1f} s",
            f"({x['package_cpu_s']:.1f} of CPU),",
            f"loaded in {x['load_s']:.2f} s (reading takes {x['read_s']:.2f})",
            *(f"\n  WRONG {line}" for line in x["mismatches"]),
        )
    print(f"{name}, us a call:", ", ".join(f"{key} {us:,.0f}" for key, us in calls.items()))
    ours, peer = found.get("braze"), found.get("aotinductor")
    targets = {}
    if ours:
        targets["loading"] = ours["load_s"] - ours["read_s"] < SECONDS_TO_LOAD
        targets["calls beside torch.compile"] = calls["braze"] <= calls["torch.compile"]
    if ours and peer:
        targets["packaging"] = ours["package_s"] * FASTER_TO_PACKAGE <= peer["package_s"]
        targets["calls beside AOTInductor"] = calls["braze"] <= calls["aotinductor"]
    for target, met in targets.items():
        print(f"  {target}: {'met' if met else 'MISSED'}", flush=True)
    return not any(x["mismatches"] for x in found.values())


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.packages", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(MODELS)}")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--engines", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument("--step", type=json.loads, help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if settings.step:
        step, name, device, folder, *engines = settings.step
        print(json.dumps(globals()[step](name, device, Path(folder), *engines)))
        return 0
    if unknown := set(settings.names) - set(MODELS):
        parser.error(f"there is no model {unknown.pop()}")
    names = settings.names or list(MODELS)
    right = [report(name, *measure(name, settings.device, settings.engines)) for name in names]
    return 0 if all(right) else 1


if __name__ == "__main__":
    sys.exit(main())
