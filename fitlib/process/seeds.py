"""Seeds, and the global generators of torch, numpy and `random`."""

import contextlib
import hashlib
import os
import random
import secrets
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.random import mtrand

from fitlib.process.console import say
from fitlib_strategies import Strategy


def seed_everything(seed: int | None = None, workers: bool = False, verbose: bool = True) -> int:
    """Seed torch, numpy and `random`, and return the seed.

    The next `fit` takes it as the run's seed, from which it derives the order of the data and the
    random streams of ranks and workers.

    Args:
        seed: An integer from 0 to 2**32 - 1. By default it is the environment variable
            `PL_GLOBAL_SEED`, or 0 if that is not set.
        workers: Makes no difference, since loader workers are always seeded.
        verbose: Whether to print the seed.
    """
    given: object = os.environ.get("PL_GLOBAL_SEED", "0") if seed is None else seed
    if isinstance(given, str) and given.isdecimal():
        given = int(given)
    if not isinstance(given, (int, np.integer)) or not 0 <= given < 2**32:
        raise ValueError(f"seed={given!r} must be an integer from 0 to {2**32 - 1}.")
    seed = int(given)
    seed_host(seed)
    torch.manual_seed(seed)
    if verbose:
        say(f"Seed set to {seed}.")
    return seed


def derive(*parts: int | str) -> int:
    """Mix a seed with labels and counters into an unrelated 63-bit seed."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def seed_host(seed: int) -> None:
    """Seed the three generators on the host, and leave those of devices alone."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def pass_on_seed() -> None:
    """Give the next run in this process another seed, unless the user sets one before it.

    A run's seed is `torch.initial_seed()`. Only that record changes, in the first eight bytes of
    the generator's state (tried with torch 2.13), and only above the 32 bits that seed the
    generator. No draw changes, nor does a generator that someone seeds with the new value.
    """
    state, seed = torch.get_rng_state(), (torch.initial_seed() + 2**32) % 2**64
    state[:8] = torch.tensor(list(seed.to_bytes(8, sys.byteorder)), dtype=torch.uint8, device="cpu")
    torch.set_rng_state(state)


def capture(strategy: Strategy | None = None) -> dict[str, Any]:
    """Return the state of the host's generators, and that of the strategy's device."""
    version, words, spare = random.getstate()
    state = {
        "torch": torch.get_rng_state(),
        "numpy": np.random.get_state(legacy=False),
        "python": (version, np.array(words, np.uint32), spare),  # quicker to save than 625 ints
    }
    if strategy is not None and (on_device := strategy.generator_state()) is not None:
        state[strategy.root_device.type] = on_device
    return state


def restore(state: dict[str, Any], strategy: Strategy | None = None) -> None:
    torch.set_rng_state(state["torch"])
    np.random.set_state(state["numpy"])
    version, words, spare = state["python"]
    random.setstate((version, tuple(words.tolist()), spare))
    if strategy is not None and strategy.root_device.type in state:
        strategy.load_generator_state(state[strategy.root_device.type])


@contextlib.contextmanager
def preserved(strategy: Strategy) -> Iterator[None]:
    """Undo whatever the block draws."""
    state = capture(strategy)
    try:
        yield
    finally:
        restore(state, strategy)


class SideStream:
    """A random stream that stands in for the host's global generators inside `with` blocks.

    Data is read on such streams. The model's own draws then do not depend on how far ahead the
    data was read, and the data does not depend on what the model drew.
    """

    def __init__(self, seed: int, torch_only: bool = False) -> None:
        self._torch = torch.Generator().manual_seed(seed).get_state()
        # Exchanging numpy's bit generator is a hundred times faster than copying its state.
        # It discards the spare normal deviate that numpy keeps, alike in every run.
        self._numpy: np.random.BitGenerator = np.random.MT19937(seed)
        self._python = random.Random(seed).getstate()
        self._torch_only = torch_only

    def __enter__(self) -> None:
        self._exchange()

    def __exit__(self, *_: object) -> None:
        self._exchange()

    def _exchange(self) -> None:
        mine, self._torch = self._torch, torch.get_rng_state()
        torch.set_rng_state(mine)
        if not self._torch_only:
            bits, self._numpy = self._numpy, mtrand.get_bit_generator()
            mtrand.set_bit_generator(bits)
            state, self._python = self._python, random.getstate()
            random.setstate(state)


class SealedStream(SideStream):
    """A side stream whose seed also serves the generators that are built without one meanwhile."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._entropy: _Entropy | None = _Entropy(seed)

    def _exchange(self) -> None:
        super()._exchange()
        self._entropy = _use_entropy(self._entropy)


class Scratch:
    """Inside `with` blocks, the host's generators may be seeded and sealed, and none of it stays.

    It costs half as much as a side stream, since it keeps nothing from block to block.
    """

    def __init__(self) -> None:
        self._numpy = np.random.MT19937(0)

    def __enter__(self) -> None:
        self._before = torch.get_rng_state(), mtrand.get_bit_generator(), random.getstate()
        self._entropy = _Entropy.in_use
        mtrand.set_bit_generator(self._numpy)

    def __exit__(self, *_: object) -> None:
        torch.set_rng_state(self._before[0])
        mtrand.set_bit_generator(self._before[1])
        random.setstate(self._before[2])
        _use_entropy(self._entropy)


def seal(seed: int) -> None:
    """From now on, derive from this seed the generators that this thread builds without one."""
    _use_entropy(_Entropy(seed))


class _Entropy:
    """Seeds for the generators of numpy and `random`, in the place of the system's.

    Each function gets a series of its own, so that one which builds a generator only once in a
    process shifts no other's. Other threads and processes get none, or all forks would draw alike.
    """

    in_use: "_Entropy | None" = None

    def __init__(self, seed: int) -> None:
        self._seed, self._calls, self.owner = seed, Counter[str](), (0, 0)

    def draw(self) -> int | None:
        frame = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__") in (__name__, "random"):
            frame = frame.f_back
        is_standard = frame.f_globals.get("__name__") in sys.stdlib_module_names  # as `tempfile` is
        if is_standard or self.owner != (os.getpid(), threading.get_ident()):
            return None
        self._calls[function := frame.f_code.co_qualname] += 1
        return derive(self._seed, function, self._calls[function])


_NUMPY_BITS, _PYTHON_SEED = secrets.randbits, random.Random.seed


def _use_entropy(entropy: _Entropy | None) -> _Entropy | None:
    """Have numpy (tried with 2) and `random` ask it, or else the system. Return the last one."""
    before, _Entropy.in_use = _Entropy.in_use, entropy
    bits, seed = _NUMPY_BITS, _PYTHON_SEED
    if entropy is not None:
        entropy.owner = os.getpid(), threading.get_ident()

        def bits(k: int) -> int:
            return entropy.draw() or _NUMPY_BITS(k)

        def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
            _PYTHON_SEED(self, entropy.draw() if a is None else a, version)

    vars(np.random.bit_generator)["randbits"] = bits
    random.Random.seed = seed  # type: ignore[method-assign]
    random.seed = vars(random)["_inst"].seed
    return before


class PrivateGenerators:
    """The generators among some objects, such as samplers, and among their attributes."""

    def __init__(self, *owners: object) -> None:
        kinds = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
        shared = (torch.default_generator, vars(random)["_inst"], vars(mtrand)["_rand"])
        values = [
            value for owner in owners for value in (owner, *getattr(owner, "__dict__", {}).values())
        ]
        self.each: list[Any] = [
            value
            for value in {id(value): value for value in values}.values()
            if isinstance(value, kinds)
            and not isinstance(value, random.SystemRandom)
            and not any(value is generator for generator in shared)
        ]

    def __bool__(self) -> bool:
        return bool(self.each)

    def capture(self) -> list[Any]:
        return [
            generator.bit_generator.state
            if isinstance(generator, np.random.Generator)
            else (getattr(generator, "get_state", None) or generator.getstate)()
            for generator in self.each
        ]

    def restore(self, states: list[Any]) -> None:
        """Put captured states back, as far as they belong to the same kinds of generators."""
        for generator, state, now in zip(self.each, states, self.capture(), strict=False):
            if type(state) is not type(now) or len(state) != len(now):
                return
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            else:
                (getattr(generator, "set_state", None) or generator.setstate)(state)

    def seed(self, seed: int) -> None:
        """Give each generator a seed of its own."""
        for position, generator in enumerate(self.each):
            own = derive(seed, position)
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(own).state
            elif isinstance(generator, torch.Generator):
                generator.manual_seed(own)
            else:
                generator.seed(own % 2**32)
