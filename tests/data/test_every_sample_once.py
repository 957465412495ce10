"""Whatever the loader, workers, ranks and stops, each epoch has what a `for` loop would give."""

import dataclasses
import random

import pytest

from tests.data.kinds import KINDS, PARTS, Data, fit

EPOCHS = 3
LIBRARIES = [kind for kind in KINDS if kind.startswith(("hf", "web"))]
OTHERS = [kind for kind in KINDS if kind not in LIBRARIES]


def by_rank(seen):
    return sorted(seen, key=lambda sample: sample[:2])


def check(kind, seed, most_ranks=2):
    draw = random.Random(f"{kind} {seed}")
    workers = draw.choice([0, 0, 1, 2])
    data = Data(
        kind, 6 * draw.randint(3, 5), draw.randint(1, 4), workers, workers * draw.random() > 0.6
    )
    options = {"max_epochs": EPOCHS, "accumulate_grad_batches": draw.randint(1, 3)}
    ranks = [draw.randint(1, most_ranks)] * 3
    if draw.random() < 0.5:
        ranks = [draw.randint(1, most_ranks) for _ in ranks]
    windows = data.count // data.batch_size // ranks[0] // options["accumulate_grad_batches"] + 1
    first = draw.randint(1, 2 * windows)
    stops = [first, first + draw.randint(1, 3), -1]
    case = f"{data} on {ranks} ranks, stopped at {stops}, {options}"
    expected = sorted(number for batch in _for_loop(data) for number in batch["id"].tolist())
    assert expected == list(range(data.count))

    seen = []
    for leg, (count, stop) in enumerate(zip(ranks, stops, strict=True)):
        more, refusal = fit(count, data, leg > 0, max_steps=stop, **options)
        if refusal is not None:
            assert kind in PARTS, f"{case}: {refusal}"
            assert count != ranks[leg - 1], f"{case}: {refusal}"
            assert not more
            assert "ranks" in refusal
            more, _ = fit(
                count, data, True, max_steps=stop, restart_epoch_on_resume=True, **options
            )
            seen = [sample for sample in seen if sample[0] < more[0][0]]
        seen += more
    for epoch in range(EPOCHS):
        assert sorted(number for e, _, number, _ in seen if e == epoch) == expected, case
    if len(set(ranks)) == 1 and "unseeded" not in kind:
        assert by_rank(seen) == by_rank(fit(ranks[0], data, **options)[0]), case


def _for_loop(data):
    loader = data.loader()
    return loader() if callable(loader) else loader


@pytest.mark.parametrize("kind", OTHERS)
def test_any_loader_workers_ranks_accumulation_and_stops(kind):
    check(kind, 0)


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(1, 9))
@pytest.mark.parametrize("kind", KINDS)
def test_a_longer_search_with_more_libraries_and_ranks(kind, seed):
    check(kind, seed, most_ranks=2 + seed % 2)


@pytest.mark.parametrize(
    ("kind", "workers"),
    [("stream", 0), ("sized stream", 2), ("cursor", 0), ("torchdata", 0), ("shuffle", 0)],
)
def test_another_number_of_ranks_with_another_batch_size(kind, workers):
    data, seen = Data(kind, 40, workers=workers), []
    for ranks, size, stop in [(2, 2, 3), (1, 5, 5), (2, 3, -1)]:
        now = dataclasses.replace(data, batch_size=size)
        more, refusal = fit(ranks, now, bool(seen), max_steps=stop, max_epochs=1)
        assert refusal is None
        seen += more
    assert sorted(number for _, _, number, _ in seen) == list(range(40))
