"""Checks that every ready-made module and callback must pass."""

import functools

import torch

from fitlib import Callback, seed_everything
from fitlib.testing.suite.toys import assert_same_weights, weights

SGD = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.5)


def also_sharded(test):
    test.also_sharded = True
    return test


def seeded(build, seed=0):
    """Build the same weights every time, with no draw from the global generator."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return build()


class Saver(Callback):
    """Saves after each window, and around validations and the ends of epochs."""

    def __init__(self):
        self.paths = []

    def save(self, fitter, module):
        if not fitter.sanity_checking:
            self.paths.append(f"{len(self.paths)}.ckpt")
            fitter.save_checkpoint(self.paths[-1])

    on_window_end = on_validation_end = on_train_epoch_end = on_train_epoch_start = save


def assert_resumes_exactly(on, build, every=1, **options):
    """`build()` gives a module, the loaders for `fit` and callbacks. Return the unbroken module."""

    def train(seed, ckpt_path=None, first=()):
        seed_everything(seed, verbose=False)
        module, loaders, callbacks = build()
        fitter = on.fitter(callbacks=[*first, *callbacks], **{"max_epochs": 2} | options)
        fitter.fit(module, *loaders, ckpt_path=ckpt_path)
        metrics = {k: float(v) for k, v in fitter.callback_metrics.items() if "second" not in k}
        return module, metrics

    saver = Saver()
    unbroken, metrics = train(0, first=[saver])
    for path in saver.paths[::every]:
        resumed, resumed_metrics = train(1, path)
        assert_same_weights(weights(resumed), weights(unbroken))
        assert resumed_metrics == metrics, path
    return unbroken
