"""Gives each fork the random numbers that it would get in a new process that repeats the import.

A global generator that the import did not touch is reseeded, and one that it seeded with a constant keeps its state.
Any other use of randomness during the import cannot be reproduced in a fork.
"""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from toolrun_worker.import_hooks import register_post_import_hook

# These keep the state of their generators in native code, where it cannot be inspected.
_NATIVE_GENERATOR_MODULES = ("torch", "tensorflow", "jax")
# A larger seed may be derived from the clock.
_MAX_CONSTANT_SEED = 10**8


class RandomnessTracker:
    """Observes an import. Create it before the import, and call `finish_import` afterwards."""

    def __init__(self) -> None:
        self._generators: dict[str, _GlobalGenerator] = {}
        self._was_urandom_called = False
        self._original_urandom = os.urandom
        # This also covers `random` and `secrets`, which bind `os.urandom` when the tool imports them.
        os.urandom = self._call_urandom
        self._is_import_finished = False
        register_post_import_hook("random", lambda module: self._track_generator(module, module.getstate))
        register_post_import_hook(
            "numpy.random", lambda module: self._track_generator(module, lambda: _get_numpy_state(module))
        )

    def finish_import(self) -> bool:
        """Remove the hooks, and return whether `prepare_generators` makes a fork equivalent to a new process."""
        os.urandom, self._is_import_finished = self._original_urandom, True
        results = [generator.finish_import() for generator in self._generators.values()]
        if self._was_urandom_called or any(name in sys.modules for name in _NATIVE_GENERATOR_MODULES):
            return False
        return all(results) and not (self._generators and self._has_other_generators())

    def prepare_generators(self) -> None:
        """Reseed or restore the global generators. Call it in each fork."""
        # `random` reseeds itself after a fork, and numpy does not.
        if (generator := self._generators.get("random")) and generator.has_constant_seed:
            generator.module.setstate(generator.state)
        if (generator := self._generators.get("numpy.random")) and not generator.has_constant_seed:
            # An integer seed would allow only 2**32 states, and `seed()` takes ten times as long as this.
            generator.module.seed(memoryview(os.urandom(32)).cast("I").tolist())

    def _call_urandom(self, size: int, /) -> bytes:
        # The import of `numpy.random` seeds its global generator.
        if "numpy.random" not in sys.modules or "numpy.random" in self._generators:
            self._was_urandom_called = True
        return self._original_urandom(size)

    def _track_generator(self, module: ModuleType, get_state: Callable[[], object]) -> None:
        if not self._is_import_finished:
            self._generators[module.__name__] = _GlobalGenerator(module, get_state)

    def _has_other_generators(self) -> bool:
        """Return whether the import created a generator that is not known to have a constant seed."""
        instances = gc.get_objects()
        if random := sys.modules.get("random"):
            for instance in _filter_instances(instances, random.Random):
                if instance is not random._inst and not isinstance(instance, random.SystemRandom):
                    return True
        if numpy_random := sys.modules.get("numpy.random"):
            for instance in _filter_instances(instances, numpy_random.BitGenerator):
                seed = getattr(instance._seed_seq, "entropy", None)
                if instance is not numpy_random.mtrand._rand._bit_generator and not _is_constant_seed(seed):
                    return True
        return False


class _GlobalGenerator:
    """Replaces `module.seed` during the import, to distinguish a seeded generator from one that was only used."""

    def __init__(self, module: Any, get_state: Callable[[], object]) -> None:
        self.module = module
        self.state = get_state()
        self.has_constant_seed = False
        self._get_state = get_state
        self._seed_generator = module.seed
        module.seed = self._record_seed

    def finish_import(self) -> bool:
        """Restore `module.seed`, and return whether the generator is untouched or has a constant seed."""
        if self.module.seed == self._record_seed:
            self.module.seed = self._seed_generator
        initial_state, self.state = self.state, self._get_state()
        return self.has_constant_seed or self.state == initial_state

    def _record_seed(self, *args: Any, **kwargs: Any) -> Any:
        seed = next(iter([*args, *kwargs.values()]), None)
        is_reproducible = self.has_constant_seed or self._get_state() == self.state
        self.has_constant_seed = is_reproducible and _is_constant_seed(seed)
        return self._seed_generator(*args, **kwargs)


def _filter_instances(instances: list[object], base_class: type) -> list[Any]:
    """Unlike `isinstance`, this does not read `__class__`, which a lazy proxy computes."""
    return [instance for instance in instances if issubclass(type(instance), base_class)]


def _get_numpy_state(numpy_random: ModuleType) -> object:
    state = numpy_random.get_state(legacy=False)
    # A unique object is unequal to every state of the default bit generator.
    is_default = state["bit_generator"] == "MT19937"
    return (state["state"]["key"].tobytes(), state["state"]["pos"]) if is_default else object()


def _is_constant_seed(seed: object) -> bool:
    return type(seed) is int and abs(seed) < _MAX_CONSTANT_SEED
