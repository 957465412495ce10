"""DeepSpeedStrategy's names and configs."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from fitlib.testing.suite.oracle import WITHIN
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader
from fitlib_strategies import DeepSpeedStrategy, MixedPrecision
from fitlib_strategies.base import RunFacts
from fitlib_strategies.sharded.zero_engine import import_deepspeed
from tests.strategies.sharded.models import Model, text, trained

pytestmark = pytest.mark.only("deepspeed")
one_stage = pytest.mark.only("deepspeed_stage_2")

#: Of the kind that Transformers users have.
AUTO = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 8, "hysteresis": 2},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.9, 0.999], "eps": "auto"}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}},
    "zero_optimization": {
        "overlap_comm": True,
        "contiguous_gradients": True,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": 10,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    "gradient_accumulation_steps": 2,
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": 2,
    "steps_per_print": 2000,
    "flops_profiler": {"enabled": False},
}


def stage(on):
    return int(on.strategy[-1])


@pytest.mark.parametrize(("precision", "within"), [("32-true", WITHIN), ("bf16-mixed", 2e-2)])
def test_offload_changes_no_result(on, precision, within):
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3, "precision": precision}
    module, fitter = Model(), on.fitter(strategy=f"{on.strategy}_offload", max_epochs=2, **options)
    fitter.fit(module, text(), text())
    assert_same_weights(module.net, trained(2 * on.ranks, 2, clip=0.3), within)
    assert all(state["exp_avg"].is_cpu for state in fitter.optimizers[0].state.values())


def test_a_json_file_with_auto_values(on):
    path = Path(f"zéro {on.rank}.json")
    path.write_text(json.dumps(AUTO, indent=2), encoding="utf-8-sig", newline="\r\n")
    module, strategy = Model(), DeepSpeedStrategy(config=path, stage=stage(on))
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3}
    on.fitter(strategy=strategy, max_epochs=2, **options).fit(module, text(), text())
    assert_same_weights(module.net, trained(2 * on.ranks, 2, clip=0.3), WITHIN)


@one_stage
def test_the_loss_scale_comes_from_the_config(on):
    strategy = DeepSpeedStrategy(config=AUTO)
    fitter = on.fitter(
        strategy=strategy, max_steps=2, accumulate_grad_batches=2, precision="16-mixed"
    )
    fitter.fit(Model(), text())
    assert fitter.precision_plugin.loss_scale == 2**8


@one_stage
def test_a_fixed_loss_scale_stays_through_an_overflow(on):
    strategy = DeepSpeedStrategy(config={"fp16": {"loss_scale": 2**30}})
    fitter = on.fitter(strategy=strategy, max_epochs=1, precision="16-mixed")
    fitter.fit(Model(), text())
    assert (fitter.global_step, fitter.precision_plugin.loss_scale) == (0, 2**30)


@pytest.mark.parametrize("consecutive", [False, True])
def test_the_loss_scale_falls_as_deepspeeds_own_does_also_across_a_resume(consecutive):
    fp16 = {"initial_scale_power": 5, "hysteresis": 3, "min_loss_scale": 3}
    strategy = DeepSpeedStrategy(config={"fp16": fp16 | {"consecutive_hysteresis": consecutive}})
    strategy.precision_plugin = ours = MixedPrecision()
    strategy.check(RunFacts(1, None, None, []))
    scalers = import_deepspeed(torch.device("cpu")).runtime.fp16.loss_scaler
    theirs = scalers.DynamicLossScaler(32, 1000, 3, 3, consecutive)
    with mock.patch.object(scalers.dist, "get_rank", return_value=1):  # there is no process group
        for overflow in map(int, "110111" + "0111" * consecutive + "1"):
            theirs.update_scale(overflow)
            ours.update_scale(overflow)
            assert ours.loss_scale == theirs.cur_scale
            state, ours = ours.state_dict(), MixedPrecision()
            ours.load_state_dict(state)
    if not consecutive:
        assert ours.loss_scale == 3
        with pytest.raises(FloatingPointError, match="min_loss_scale"):
            ours.update_scale(True)


@one_stage
def test_a_schedule_that_only_the_config_has_is_refused(on):
    strategy = DeepSpeedStrategy(config={"scheduler": AUTO["scheduler"]})
    with on.raises(ValueError, "WarmupLR.*configure_optimizers"):
        on.fitter(strategy=strategy, max_epochs=1).fit(Regression(), loader())


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "bf16-true"])
def test_half_weights_resume_exactly_with_batch_norm(on, precision):
    half = "fp16" if precision == "16-mixed" else "bf16"
    types = set()

    class Noting(nn.Linear):
        def forward(self, inputs):
            types.add(self.weight.dtype)
            return super().forward(inputs)

    def run(epochs, ckpt_path=None):
        module = Regression(lr=0.01)
        module.net.insert(0, nn.BatchNorm1d(4))
        module.net[1].__class__ = Noting
        strategy = DeepSpeedStrategy(stage=stage(on), config={half: {"enabled": True}})
        fitter = on.fitter(strategy=strategy, max_epochs=epochs, precision=precision)
        fitter.fit(module, loader(48), loader(), ckpt_path=ckpt_path)
        fitter.save_checkpoint(f"{epochs}.ckpt")
        assert fitter.global_step > 0
        return module

    run(1)
    assert_same_weights(run(2, "1.ckpt"), run(2))
    assert types == {torch.float16 if precision == "16-mixed" else torch.bfloat16}


@one_stage
@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"gradient_accumulation_steps": 4}, r'steps": 4.*Fitter\(accumulate_grad_batches=1\)'),
        ({"gradient_clipping": 1.0}, r'clipping": 1.0.*Fitter\(gradient_clip_val=None\)'),
        ({"bf16": {"enabled": True}}, r'"bf16.enabled": true.*Fitter\(precision="32-true"\)'),
        ({"train_micro_batch_size_per_gpu": 8}, 'gpu": 8.*batch_size=2'),
        ({"train_batch_size": 64}, '"train_batch_size": 64.*batch_size=2 on'),
        ({"optimizer": {"type": "Lamb"}}, '"Lamb".*AdamW from configure_optimizers'),
        ({"optimizer": {"type": "Adam", "params": {"lr": 0.5}}}, 'lr": 0.5.*lr=0.01'),
        ({"optimizer": {"params": {"adam_w_mode": False}}}, 'mode": false.*adam_w_mode=True'),
        ({"optimizer": {"params": {"momentum": 0.9}}}, "AdamW without momentum"),
        ({"scheduler": {"params": {"warmup_num_steps": 5}}}, "warmup_num_steps.*configure_opt"),
    ],
)
def test_a_contradiction_names_both_sides_before_step_one(on, config, words):
    fitter = on.fitter(strategy=DeepSpeedStrategy(config=config), max_epochs=1)
    with on.raises(ValueError, words):
        fitter.fit(Model(), text())
    assert fitter.global_step == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stage": 0}, 'Stage 0 is strategy="ddp"'),
        ({"stage": 3, "config": {"zero_optimization": {"stage": 2}}}, r'stage": 2.*\(stage=3\)'),
        ({"stage": 2, "offload_parameters": True}, "needs stage=3"),
        ({"config": {"zero_optimisation": {}}}, 'Did you mean "zero_optimization"'),
        ({"config": {"zero_optimization": True}}, "needs an object"),
        ({"config": {"zero_optimization": {"offload_param": {"device": "nvme"}}}}, "NVMe"),
        ({"config": {"zero_optimization": {"zero_quantized_weights": True}}}, "zero_quantized"),
        ({"config": {"zero_optimization": {"offload_param": {"device": "cpu"}}}}, "needs stage=3"),
        ({"config": {"zero_optimization": {"offload_optimizer": {"ratio": 0.3}}}}, r"er\.ratio"),
        ({"config": {"fp16": {"hysterisis": 2}}}, r'fp16\.hysterisis.*Did you mean "hysteresis"'),
        ({"config": {"bf16": {"bf16_optimizer_states": True}}}, "bf16_optimizer_states"),
        ({"config": {"zero_force_ds_cpu_optimizer": True}}, "module's own optimizer"),
        ({"stage": 1, "config": {"data_types": {"grad_accum_dtype": "bf16"}}}, "adds up in fp32"),
    ],
)
def test_bad_arguments_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        DeepSpeedStrategy(**options)


@pytest.mark.parametrize(
    ("content", "words"),
    [("{'a': 1}", "line 1"), ("[]", "holds a list"), ('{"fp16": {}, "fp16": {}}', '"fp16" twice')],
)
def test_a_bad_file_is_named(content, words):
    Path("zero.json").write_text(content)
    with pytest.raises(ValueError, match=rf"zero\.json.*{words}"):
        DeepSpeedStrategy(config="zero.json")


@pytest.mark.only("deepspeed_stage_3")
def test_a_compiled_network_trains(on):
    module, plain = Regression(), Regression()
    module.net = torch.compile(module.net, backend="eager")
    for each in (module, plain):
        on.fitter(max_epochs=1).fit(each, loader())
    assert_same_weights(module.net._orig_mod, plain.net)


@pytest.mark.parametrize("base", ["peft's", "narrower"])
def test_a_frozen_base_in_the_optimizer_gets_no_state_and_no_fp32_twin(on, base):
    class Adapted(Regression):
        def __init__(self):
            super().__init__()
            self.net[0].requires_grad_(False)
            if base == "narrower":
                self.net[0].bfloat16()
            else:
                self.net.peft_config = {}

        def on_train_end(self):
            strategy, optimizer = self.fitter.strategy, self.optimizers()
            twins.extend(map(id, strategy._engine.trained))
            with_state.extend(map(id, optimizer.state))

    module, twins, with_state = Adapted(), [], []
    before = module.net[0].weight.detach().clone()
    on.fitter(max_steps=2, precision="bf16-mixed").fit(module, loader())
    adapters = [id(each) for each in module.parameters() if each.requires_grad]
    assert twins == adapters
    assert set(with_state) == set(adapters)
    torch.testing.assert_close(module.net[0].weight.detach(), before, rtol=0, atol=0)
