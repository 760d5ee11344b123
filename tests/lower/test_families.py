"""A family of rules is imported only when a graph needs it, and is then found."""

import subprocess
import sys

import pytest

from braze import lower


@pytest.mark.parametrize("table", [lower.RULES, lower.FORMS], ids=["rules", "forms"])
def test_each_op_is_found_in_the_first_family_that_has_it(table):
    expected = {op: x for name in reversed(table.patterns) for op, x in table.of(name).items()}
    assert dict(table) == expected


PROGRAM = """
import sys, torch
from braze.backend import braze

torch.compile(lambda x: x.softmax(-1), backend=braze)(torch.randn(4, 8))
(weight := torch.ones(4, requires_grad=True)).grad = torch.ones(4)
torch.compile(torch.optim.SGD([weight], lr=0.5).step, backend=braze)()
assert weight.tolist() == [0.5] * 4
print(*sys.modules)
"""


def test_small_functions_import_only_what_they_need(tmp_path, monkeypatch):
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path))
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert "braze.lower.norms" in (imported := done.stdout.split()), done.stderr
    assert "torch._inductor.lowering" not in imported
    unneeded = (
        *("lower.attention", "lower.pooling", "lower.batches.grouping", "tune", "debug.repro"),
        *(f"frontend.tracing.{x}" for x in ("autograd", "masks", "logits.rewrite", "complex")),
    )
    assert [x for x in imported if x.removeprefix("braze.").startswith(unneeded)] == []
