"""Hooks imports, gives each upstream function one wrapper, and undoes that. The only user of wrapt."""

from __future__ import annotations

import functools
import inspect
import sys
from threading import RLock, get_ident
from typing import Any, Callable, Sequence

import wrapt

from ..calls import dispatch, plans
from ..calls.dispatch import Handler
from ..calls.table import SPECS, WAIT, Spec
from ..calls.threads import busy
from . import aliases, compiler, guards
from .patch import Guard, NotNeeded, OnFailure, Patch, Target, Unsupported, load_patches, logger
from .settings import Settings
from .upstream import C10D

_lock = RLock()
_enabled: list[Patch] = []
_hooked: set[str] = set()
_sites: list[Site] = []

wrapt.register_post_import_hook(compiler.adopt_tracing_test, "torch.compiler")


class Moved(Exception):
    """A target is missing, or takes other arguments than the patch expects."""


class _FunctionWrapper(wrapt.FunctionWrapper):  # type: ignore[misc]
    """Pickles and copies as the function that it stands for does."""

    def __init__(self, function: Any, handler: Handler, enabled: Any) -> None:
        # With None for the instance, wrapt would look for one on every call. The AttributeError that it
        # swallows there costs as much as all our checks.
        super(wrapt.FunctionWrapper, self).__init__(function, False, handler, enabled, "function")

    def __reduce_ex__(self, protocol: Any) -> str:
        return str(self.__qualname__)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        return self


class Site:
    """One wrapped attribute. Once retired its wrapper only forwards, for whoever still holds it."""

    def __init__(self, owner: Any, name: str, handler: Handler) -> None:
        self.owner, self.name = owner, name
        self.original = inspect.getattr_static(owner, name)
        self.inherited = name not in vars(owner)
        self._live = [True]  # a list, because wrapt tests its truth without calling back into Python
        self.wrapper: Any
        if isinstance(self.original, (staticmethod, classmethod)):
            self.wrapper = type(self.original)(_method_wrapper(self.original.__func__, handler, self._live))
        elif isinstance(owner, type):
            self.wrapper = _method_wrapper(getattr(owner, name), handler, self._live)
        else:
            self.wrapper = _FunctionWrapper(self.original, handler, self._live)
        setattr(owner, name, self.wrapper)

    def retire(self) -> None:
        self._live.clear()
        if vars(self.owner).get(self.name) is self.wrapper:
            if self.inherited:
                delattr(self.owner, self.name)
            else:
                setattr(self.owner, self.name, self.original)


def _method_wrapper(original: Any, handler: Handler, live: list[bool]) -> Any:
    """A plain function: Dynamo skips wrapt's on methods, and bound ones can't be deep-copied."""

    def guarded(*args: Any, **kwargs: Any) -> Any:
        # Busy, as in the wait() inside a sync collective, which is guarded as a whole.
        if compiler.is_tracing() or get_ident() in busy or not live:
            return original(*args, **kwargs)
        return handler(original, None, args, kwargs)

    compiler.never_compile(guarded)
    return functools.wraps(original)(guarded)


def install(settings: Settings) -> None:
    patches = sorted(load_patches().values(), key=lambda patch: patch.order)
    for patch in patches:
        patch.reset()
        patch.mode, patch.settings = settings.modes[patch.name], settings
    _enabled[:] = [patch for patch in patches if patch.mode != "off"]
    for name in dict.fromkeys(module for patch in _enabled for module in patch.modules):
        if sys.modules.get(name) is not None:
            _patch_module(name, sys.modules[name])
        elif name not in _hooked:
            _hooked.add(name)
            wrapt.register_post_import_hook(functools.partial(_patch_module, name), name)


def uninstall() -> None:
    with _lock:
        for patch in _enabled:
            patch.tear_down()
            patch.mode = "off"
        for site in reversed(_sites):
            site.retire()
        aliases.rebind({id(site.wrapper): site.original for site in _sites})
        plans.configure([])
        _enabled.clear()
        _sites.clear()


def _patch_module(name: str, module: Any) -> None:
    with _lock:
        patches = [patch for patch in _enabled if name in patch.modules and name not in patch.states]
        try:
            _wrap_targets(name, module, [patch for patch in patches if _is_needed(patch, name, module)])
        except Exception as error:  # it would fail the user's import
            for patch in patches:
                patch.fault(error, log=patch is patches[0])


def _is_needed(patch: Patch, name: str, module: Any) -> bool:
    try:
        patch.probe_release(module)
        patch.states[name] = "active", ""
    except NotNeeded as reason:
        patch.states[name] = "not needed", str(reason)
    except Unsupported as reason:
        patch.states[name], patch.unsupported = ("failed", str(reason)), True
    except Exception as error:
        patch.fault(error)
    return patch.states.get(name) == ("active", "")


def _wrap_targets(name: str, module: Any, patches: list[Patch]) -> None:
    watchers: dict[Target, list[tuple[Patch, Guard]]] = {}
    for patch in patches:
        for target, guard in patch.guards:
            if target.module == name:
                watchers.setdefault(target, []).append((patch, guard))
    checkers = [patch for patch in patches if patch.check_call and name == C10D]
    specs: dict[Target, Spec] = {spec.target: spec for spec in SPECS} if checkers else {}
    if checkers:
        plans.configure(checkers)
        for target, guard in dispatch.GUARDS:
            watchers.setdefault(target, []).append((checkers[0], guard))

    first = len(_sites)
    for target in [*specs, *watchers]:
        try:
            for owner, attribute in _locate(module, target):
                handler = dispatch.handler(specs[target]) if target in specs else _handler(watchers[target], target)
                wrap = functools.partial(_wrap, owner, attribute, handler)
                if target is WAIT:  # every sync call passes through it, for nothing
                    plans.on_first_async_call.append(wrap)
                else:
                    wrap()
        except Moved as reason:
            affected = checkers if target in specs else [patch for patch, _ in watchers[target]]
            if any(patch.states[name][0] == "active" for patch in affected):
                names = [patch.name for patch in affected]
                logger.warning("pghardening[%s]: %s, so it runs unguarded", ", ".join(names), reason)
            for patch in affected:
                patch.states[name] = "failed", str(reason)
    aliases.rebind({id(site.original): site.wrapper for site in _sites[first:] if inspect.ismodule(site.owner)})
    for patch in patches:
        patch.set_up()


def _wrap(owner: Any, name: str, handler: Handler) -> None:
    _sites.append(Site(owner, name, handler))


def _locate(module: Any, target: Target) -> list[tuple[Any, str]]:
    """The attributes to wrap, each as its owner and its name."""
    *path, attribute = target.path.split(".")
    try:
        owner = functools.reduce(getattr, path, module)
        function = getattr(owner, attribute)
        function = getattr(function, "__func__", function)  # of a classmethod, whose guards get `cls`
    except AttributeError:
        if target.optional:
            return []
        raise Moved(f"{target.module} has no {target.path}") from None
    _check_signature(function, target)
    owners = [owner]
    # Another library may have wrapped the public name only, around an original that it keeps to itself.
    public = sys.modules.get("torch.distributed") if owner is module and target.module == C10D else None
    if public and vars(public).get(attribute, function) is not function:
        owners.append(public)
    return [(each, attribute) for each in owners]


def _check_signature(function: Any, target: Target) -> None:
    if not callable(function) or getattr(function, "__isabstractmethod__", False):
        raise Moved(f"{target.module} does not implement {target.path}")
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # a builtin
        return
    actual = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    if any(each.kind == each.VAR_POSITIONAL for each in parameters):  # another library's wrapper
        return
    required, _, later = (part.split() for part in target.parameters.partition("|"))
    expected = required + later
    if len(actual) < len(required) or any(ours != theirs for ours, theirs in zip(expected, actual)):
        raise Moved(f"the signature of {target.path} is ({', '.join(actual)}), not ({', '.join(expected)})")


def _handler(steps: Sequence[guards.Step], target: Target) -> Handler:
    explainers = [(patch, guard) for patch, guard in steps if isinstance(guard, OnFailure)]
    if len(explainers) == len(steps):
        return _failure_handler(explainers)
    set_hook, places = compiler.frame_hook_setter(), target.places

    def handle(function: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        hook = set_hook(None)
        try:
            call = functools.partial(_call_with_hook, set_hook, hook) if hook is not None else None
            return guards.run(steps, guards.Invocation(function, places, args, kwargs), call)
        finally:
            if hook is not None:
                set_hook(hook)

    compiler.never_compile(handle)
    return handle


def _failure_handler(explainers: Sequence[tuple[Patch, OnFailure]]) -> Handler:
    def explain(error: Exception) -> None:
        for patch, guard in explainers:
            try:
                guard.explain(error)
            except Exception as raised:
                patch.contain(raised)

    explain_uncompiled = compiler.never_compile(explain, nor_what_it_calls=True)

    def handle(function: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            explain_uncompiled(error)
            raise

    return compiler.never_compile(handle)


def _call_with_hook(set_hook: Callable[[Any], Any], hook: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """Upstream runs with the compiler as the caller had it."""
    set_hook(hook)
    try:
        return function(*args, **kwargs)
    finally:
        set_hook(None)
