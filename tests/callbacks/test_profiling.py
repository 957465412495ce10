import json
import time
from collections import Counter
from pathlib import Path

import pytest
from torch.profiler import ProfilerActivity, profile, schedule
from torch.utils.data import DataLoader, default_collate

from fitlib import Callback
from fitlib.testing.suite.toys import (
    MemoryLogger,
    Regression,
    assert_same_weights,
    loader,
    quiet_fitter,
    samples,
)


@pytest.mark.parametrize("manual", [False, True])
def test_the_simple_profiler_puts_each_second_where_it_was_spent(monkeypatch, capsys, manual):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def spend(seconds, result=None):
        now[0] += seconds
        return result

    class Slow(Regression):
        automatic_optimization = not manual

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            loss.register_hook(lambda _: spend(100))
            return self.minimize(loss, self.optimizers()) if manual else loss

        def forward(self, inputs):
            return spend(10, self.net(inputs))

        def configure_optimizers(self):
            optimizer = spend(7, super().configure_optimizers())
            optimizer.register_step_pre_hook(lambda *_: spend(1000))
            return optimizer

        def on_train_epoch_end(self):
            spend(3)

    class Talker(Callback):
        def on_after_backward(self, fitter, module):
            spend(5)

    data = DataLoader(samples(), 4, collate_fn=lambda rows: spend(1, default_collate(rows)))
    options = {"max_epochs": 2, "num_sanity_val_steps": 0, "logger": MemoryLogger()}
    fitter = quiet_fitter(profiler="simple", callbacks=Talker(), **options)
    fitter.fit(Slow(), data, data)

    talker = f"callback {Talker.__qualname__}"
    assert {name: seconds for name, seconds in fitter.profiler.seconds.items() if seconds} == {
        "data": 8,
        "forward": 80,
        "backward": 800,
        "optimizer": 8000,
        talker: 40,
        "validation data": 8,
        "validation forward": 80,
        "module hooks": 6,
        "other": 7,
    }
    assert fitter.profiler.calls["logger MemoryLogger"] > 0
    lines = capsys.readouterr().out.partition("Where the time of fit went:\n")[2].splitlines()
    assert lines[2].split() == ["optimizer", "8000.000", "88.6%", "8", "1000000.000"]
    fitter.test(fitter.model, data, verbose=False)
    assert (fitter.profiler.seconds["forward"], fitter.profiler.seconds["backward"]) == (40, 0)


@pytest.mark.parametrize("kind", ["simple", "pytorch"])
def test_profiling_changes_no_result_and_leaves_nothing_behind(on, kind):
    plain, watched = Regression(), Regression()
    on.fitter(max_epochs=2).fit(plain, loader(32), loader())
    fitter = on.fitter(max_epochs=2, profiler=kind)
    fitter.fit(watched, loader(32), loader())
    assert_same_weights(watched, plain)
    assert "run_step" not in vars(fitter.strategy)
    if kind == "pytorch":
        assert Path(f"trace-fit-step5-rank{on.rank}.json").exists()


def events(path):
    trace = json.loads(Path(path).read_text())["traceEvents"]
    return Counter(event["name"] for event in trace if event.get("cat") != "gpu_user_annotation")


def test_a_torch_profile_is_stepped_and_writes_its_traces():
    plan = schedule(wait=1, warmup=1, active=2, repeat=2)
    given = profile(activities=[ProfilerActivity.CPU], schedule=plan, acc_events=True)
    fitter = quiet_fitter(max_steps=10, accumulate_grad_batches=2, profiler=given)
    fitter.fit(Regression(), loader())

    assert given.step_num == 10
    assert [Path(path).name for path in fitter.profiler.paths] == [
        "trace-fit-step4-rank0.json",
        "trace-fit-step8-rank0.json",
    ]
    counts = events(fitter.profiler.paths[1])
    assert (counts["ProfilerStep#6"], counts["ProfilerStep#7"], counts["ProfilerStep#5"]) == (
        1,
        1,
        0,
    )
    assert (counts["fitlib: backward"], counts["fitlib: optimizer"]) == (4, 2)


def test_a_profiles_own_handler_is_used_and_one_without_a_schedule_records_everything():
    given = profile(on_trace_ready=lambda done: done.export_chrome_trace("mine.json"))
    fitter = quiet_fitter(profiler=given)
    fitter.predict(Regression(), loader())
    assert (given.step_num, fitter.profiler.paths) == (4, [])
    assert events("mine.json")["fitlib: forward"] == 4


def test_a_failed_or_a_short_run_stops_the_profiler_and_says_so():
    with pytest.warns(UserWarning, match=r"recorded none of the 1 step"):
        quiet_fitter(max_steps=1, profiler="pytorch").fit(Regression(), loader())
    fitter = quiet_fitter(max_steps=9, profiler=profile())
    with pytest.raises(RuntimeError, match="shapes"):
        fitter.fit(Regression(), [*loader(), [samples().tensors[1]] * 2])
    assert events(fitter.profiler.paths[0])["fitlib: optimizer"] == 4
    with pytest.raises(ValueError, match='Did you mean "simple"'):
        quiet_fitter(profiler="simpel")
