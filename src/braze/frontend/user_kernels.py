"""Launches the Triton kernels that users write, through Triton's own launcher and autotuner."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

from braze.frontend import private
from braze.frontend.caching.triton_kernels import Launch

_torchs = private.Module("torch._higher_order_ops.triton_kernel_wrap")
_WITHOUT_HOOKS = weakref.WeakSet[object]()
_LAUNCHES = weakref.WeakKeyDictionary[object, Launch]()


def launcher(kernel_index: int, constants_index: int) -> Callable[..., tuple[()]]:
    """A function named after the kernel, which takes what tracing recorded of one launch."""
    kernel: Any = _torchs.kernel_side_table.get_kernel(kernel_index)
    constants = _torchs.kernel_side_table.get_constant_args(constants_index)

    def grid_of(grids: Sequence[Any], chosen: Mapping[str, Any]) -> Any:
        """Tracing evaluated the grid for each of the autotuner's configurations."""
        for config, grid in zip(kernel.configs, grids, strict=True):
            if all(chosen.get(name, value) == value for name, value in config.all_kwargs().items()):
                return grid
        raise RuntimeError(f"{launch.__name__} was launched with an untraced configuration")

    def launch(arguments: dict[str, Any], *, grid: list[Any], **settings: Any) -> tuple[()]:
        if any(settings.values()):  # tensor descriptors and the like, which torch rebuilds
            _torchs.triton_kernel_wrapper_mutation(
                kernel_idx=kernel_index,
                constant_args_idx=constants_index,
                grid=grid,
                kwargs=arguments,
                **settings,
            )
            return ()
        named = {**arguments, **constants}
        leading = []  # the autotuner finds the tensors that it restores by position
        for name in kernel.arg_names:
            if name not in named:
                break
            leading.append(named.pop(name))
        kernel[grid[0] if len(grid) == 1 else lambda meta: grid_of(grid, meta)](*leading, **named)
        return ()

    function, has_hooks = kernel, False
    while hasattr(function, "fn"):
        has_hooks |= bool(getattr(function, "pre_run_hooks", ()))
        function = function.fn
    launch.__name__ = f"triton.{function.__name__}"
    if not has_hooks:  # Dynamo refuses an autotuner's
        _WITHOUT_HOOKS.add(launch)
    _LAUNCHES[launch] = Launch(kernel_index, constants_index)
    return launch


def launch_of(target: object) -> Launch | None:
    """The arguments of `launcher`, if that has made `target`."""
    return _LAUNCHES.get(target) if isinstance(target, FunctionType) else None


def only_launches(target: object) -> bool:
    """Whether `target` is a `launcher` that runs none of the user's Python."""
    return isinstance(target, FunctionType) and target in _WITHOUT_HOOKS
