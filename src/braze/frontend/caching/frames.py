"""What Dynamo makes of one frame, in a form that another process can install in place of tracing.

That is new bytecode, the globals that it calls, and guards. Dynamo's own precompile cache drops
each guard on an identity, such as which function an attribute holds. So it can give stale results,
and braze uses only its means to build guards without a trace.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import pickle
import sys
import types
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from braze.errors import Unreadable, Unstorable
from braze.frontend import private
from braze.frontend.caching import keys, pickling
from braze.frontend.caching.unguarded import Notes, Unguarded, taking_notes
from braze.frontend.caching.values import Describer
from braze.frontend.caching.witnesses import Witnessed

_dynamo: Any = torch._dynamo
_Resumes = private.find("torch._dynamo.resume_execution.ContinueExecutionCache")
_BUILTINS = "__builtins_dict___braze"  # Dynamo's own name for it may be given out again


@dataclass(frozen=True)
class Call:
    """What Dynamo's callback is given when no compiled code accepts a frame."""

    frame: Any
    cache_entry: Any
    hooks: Any
    frame_state: Any

    def describe(self) -> list[object]:
        """What must be equal, before any guard is looked at."""
        if torch.__version__ < "2.14":
            raise Unstorable("the guards of a torch before 2.14 leave too much out")
        if self.hooks.guard_filter_fn or _dynamo.convert_frame._bytecode_hooks:
            raise Unstorable("its guards are filtered, or its bytecode is rewritten")
        code, items = self.frame.f_code, self.frame.f_locals.values()
        items = (*items, *(x[0] for x in items if type(x) is tuple and x))  # as in `*args`
        values = (x.__self__ if isinstance(x, types.MethodType) else x for x in items)
        settings = [x.get_config_copy() for x in (_dynamo.config, torch.compiler.config)]
        describer = Describer()
        ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        return [
            (describer.digest(code), code.co_filename, code.co_firstlineno, code.co_linetable),
            describer.home(self.frame.f_globals),
            [describer.digest(type(x)) for x in values if isinstance(x, torch.nn.Module)],
            *keys.surroundings(),
            [(k, describer.roughly(x)) for s in settings for k, x in s.items() if "dir" not in k],
            _dynamo.utils._get_error_on_graph_break(),
            torch.cuda.is_available(),
            ranks and (torch.distributed.get_rank(), torch.distributed.get_world_size()),
        ]

    def sizes_seen(self) -> dict[str, Any]:
        """Dynamo's record of this function's inputs, by which it makes a changing size dynamic."""
        identity = _dynamo.pgo.CodeId.make(self.frame.f_code, self.frame.closure)
        return _dynamo.pgo.get_code_state()[identity].automatic_dynamic  # type: ignore[no-any-return]


@dataclass
class Watched:
    """What is kept of a frame that Dynamo has converted, or why nothing is."""

    pickled: bytes | None = None  # a `Frame`
    refusal: Exception | None = None


@contextlib.contextmanager
def watching(call: Call, stored: Callable[[Any], object]) -> Iterator[Watched]:
    """`stored` gives what to keep for a function of the backend's. Hold Dynamo's lock."""
    outputs, is_first = _dynamo.convert_frame.DynamoOutput, not call.sizes_seen()
    build_guards = outputs.build_guards

    def build_and_note(output: Any, code: types.CodeType, *args: Any, **kwargs: Any) -> Any:
        manager = build_guards(output, code, *args, **kwargs)
        if code is call.frame.f_code:  # tracing may compile other functions on its way
            try:
                watched.pickled = Frame.pickled(call, output, notes, stored, is_first)
            except Exception as error:  # describing runs the user's code, such as `__len__`
                watched.refusal = error.with_traceback(None)
        return manager

    with taking_notes() as notes, mock.patch.object(outputs, "build_guards", build_and_note):
        yield (watched := Watched())


@dataclass(frozen=True)
class _Resume:
    """The rest of a function after a graph break. Dynamo makes it again, and so knows it later."""

    line: int
    arguments: tuple[Any, ...]
    digest: str

    @staticmethod
    def of(function: Any, origin: types.CodeType) -> _Resume:
        code = function.__code__
        if code not in _Resumes.generated_code_metadata:  # it makes the function, from a closure
            code = inspect.getclosurevars(function).nonlocals["code"]
        (arguments,) = (key for key, made in _Resumes.cache[origin].items() if made is code)
        return _Resume(code.co_firstlineno, arguments, Describer().digest(code))

    def function(self, name: str, frame: Any) -> Any:
        code = _Resumes.lookup(_origin(frame.f_code), self.line, 0, *self.arguments)
        if Describer().digest(code) != self.digest:
            raise Unreadable("the code after a graph break has changed")
        make = functools.partial(types.FunctionType, code, frame.f_globals, name, None)
        return make if code.co_freevars else make()


@dataclass(frozen=True)
class Frame:
    code: types.CodeType
    imports: Mapping[str, str]  # this and the next three are by the names of globals
    graphs: Mapping[str, Any]
    resumes: Mapping[str, _Resume]
    renamed: Mapping[str, str]
    guards: Witnessed
    unguarded: Unguarded
    sizes_seen: Mapping[str, Any]
    follows_change: bool  # it is dynamic since a size has changed, so it suits no first call

    @staticmethod
    def pickled(
        call: Call, result: Any, notes: Notes, stored: Callable[[Any], object], is_first: bool
    ) -> bytes:
        output = result.tracer_output.output_graph
        builtins = output.name_of_builtins_dict_key_in_fglobals
        imports, graphs, resumes = dict(output.import_sources), {}, {}
        renamed = {builtins: _BUILTINS}
        for name in output.installed_globals - {builtins}:
            item = output.global_scope[name]
            if name.startswith("__compiled_fn"):
                graphs[name] = stored(item)
            elif name.startswith("__resume_at"):
                resumes[name] = _Resume.of(item, _origin(call.frame.f_code))
            elif isinstance(item, types.ModuleType) and sys.modules.get(item.__name__) is item:
                renamed[name] = f"__import_{item.__name__.replace('.', '_dot_')}"
                imports[renamed[name]] = item.__name__
            else:
                raise Unstorable(f"Dynamo has given it the global {name}")
        guards, addresses = Witnessed.of(output, describer := Describer())
        unguarded = Unguarded.of(output.tracing_context.traced_code, notes, describer)
        describer.digest(result.bytecode)  # which refuses a constant that is not plain
        sizes = dict(call.sizes_seen())
        follows_change = not is_first and any(map(_varies, sizes.values()))
        frame = Frame(
            result.bytecode,
            imports,
            graphs,
            resumes,
            renamed,
            guards,
            unguarded,
            sizes,
            follows_change,
        )
        content = pickling.dumps(frame, renamed)
        if any(pickle.dumps(address, 2)[2:-1] in content for address in addresses):
            raise Unstorable("it keeps the id of an object")
        return content

    def install(self, call: Call, restore: Callable[[Any], Any]) -> Any:
        """Gives the callback's result. Raises unless tracing would give an equivalent one."""
        frame, scope, seen = call.frame, call.frame.f_globals, call.sizes_seen()
        if self.follows_change and not seen:
            raise Unreadable("no size has changed yet")
        for name in seen.keys() & self.sizes_seen.keys():
            if copy.copy(seen[name]).__ior__(self.sizes_seen[name]) != self.sizes_seen[name]:
                raise Unreadable(f"the size of {name} varies")
        scope.update({alias: pickling.module(name) for alias, name in self.imports.items()})
        scope[_BUILTINS] = frame.f_builtins
        self.guards.compare(frame, describer := Describer())
        self.unguarded.compare(describer)
        manager = self.guards.build(frame, call.hooks)

        added = {name: _dynamo.disable(restore(graph)) for name, graph in self.graphs.items()}
        added |= {name: x.function(name, frame) for name, x in self.resumes.items()}
        names = {name: f"{name}_{uuid.uuid4().hex}" for name in added} | dict(self.renamed)
        code = self.code.replace(co_names=tuple(names.get(x, x) for x in self.code.co_names))
        utils, frames = _dynamo.utils, _dynamo.convert_frame
        cleanups = [utils.CleanupHook.create(scope, names[name], x) for name, x in added.items()]
        utils.CleanupManager.instance[code] = cleanups
        utils.orig_code_map[code] = frame.f_code
        frames.output_codes.add(code)
        seen.update(self.sizes_seen)
        number = frames.get_compile_id(call.frame_state)
        guarded = _dynamo.types.GuardedCode(
            code, manager, number, f"Torch-Compiled Region: {number}"
        )
        return _dynamo.types.wrap_guarded_code(guarded)


def _varies(seen: Any) -> bool:
    dynamic = _dynamo.pgo.auto_dynamic
    if isinstance(seen.size, tuple):
        return dynamic in seen.size or (isinstance(seen.stride, tuple) and dynamic in seen.stride)
    return seen.scalar is dynamic


def _origin(code: types.CodeType) -> types.CodeType:
    """The user's function, if `code` is the rest of one."""
    metadata = _Resumes.generated_code_metadata.get(code)
    return code if metadata is None else metadata.code
