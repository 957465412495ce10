"""peft's adapters under each strategy, and their exports, read back by peft and Transformers."""

import math
import os

import peft
import pytest
import torch
import transformers as hf

from fitlib.callbacks import ActivationCheckpointing
from fitlib.tasks import TransformersTask
from fitlib.testing.suite.toys import assert_same_weights, quiet_fitter
from tests.checks import SGD, also_sharded, seeded
from tests.tasks.tiny_models import batches, collate, samples, tiny

_PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
CONFIGS = {
    "lora": lambda: peft.LoraConfig(
        r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    ),
    "dora_and_head": lambda: peft.LoraConfig(
        r=2, target_modules=["up_proj"], use_dora=True, modules_to_save=["lm_head"]
    ),
    "ia3": lambda: peft.IA3Config(task_type="CAUSAL_LM"),
    "prompt": lambda: peft.PromptTuningConfig(**_PROMPT),
    "prefix": lambda: peft.PrefixTuningConfig(**_PROMPT),
}
BATCH = collate(samples("llama", 5))


def adapted(kind, dtype=torch.float32):
    return seeded(lambda: peft.get_peft_model(tiny("llama").to(dtype), CONFIGS[kind]()))


def stepped(model):
    model(**BATCH).loss.backward()
    SGD([each for each in model.parameters() if each.requires_grad]).step()
    return model.eval()


def assert_trains_and_exports(on, kind):
    def export(fitter):
        whole, fitter.strategy.whole = fitter.strategy.whole, lambda p: taken.append(p) or whole(p)
        task.save_pretrained(kind)
        del fitter.strategy.whole
        if kind not in ("prompt", "prefix"):
            task.save_pretrained(f"{kind}-merged", merge=True)

    task, expected, taken = TransformersTask(adapted(kind), SGD), stepped(adapted(kind)), []
    fitter = on.fitter(max_steps=1, accumulate_grad_batches=3, callbacks={"on_train_end": export})
    fitter.fit(task, batches("llama", 5, 2))
    assert_same_weights(task.model, expected, within=1e-5)
    trainable = [each for each in task.parameters() if each.requires_grad]
    assert len(fitter.optimizers[0].param_groups[0]["params"]) == len(trainable) == len(taken)

    loaded = [peft.PeftModel.from_pretrained(tiny("llama"), kind)]
    if os.path.exists(f"{kind}-merged"):
        loaded.append(hf.AutoModelForCausalLM.from_pretrained(f"{kind}-merged"))
        assert loaded[1].state_dict().keys() == tiny("llama").state_dict().keys()
    for model in loaded:
        logits = model.eval()(**BATCH).logits
        torch.testing.assert_close(logits, expected(**BATCH).logits, atol=1e-4, rtol=0)


@also_sharded
@pytest.mark.parametrize("kind", ["lora", "prompt"])
def test_an_adapter_trains_and_is_exported_without_its_base(on, kind):
    assert_trains_and_exports(on, kind)


@also_sharded
@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["dora_and_head", "ia3", "prefix"])
def test_so_do_the_rarer_ones(on, kind):
    assert_trains_and_exports(on, kind)


@also_sharded
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_bf16_base_stays_so_under_fp32_adapters(on, precision):
    start, expected = adapted("lora", torch.bfloat16), stepped(adapted("lora", torch.bfloat16))
    task = TransformersTask(adapted("lora", torch.bfloat16), SGD)
    fitter = on.fitter(max_steps=1, accumulate_grad_batches=3, precision=precision)
    fitter.fit(task, batches("llama", 5, 2))
    for now, before, after in zip(*(m.parameters() for m in (task, start, expected)), strict=True):
        assert now.dtype is (torch.float32 if now.requires_grad else torch.bfloat16)
        assert (now - after).norm() <= 0.2 * (after - before).norm()  # bf16 rounds coarsely


@pytest.mark.parametrize("kind", ["prompt", "prefix"])
def test_learned_prompts_evaluate(kind):
    model, seen = adapted(kind).eval(), []
    outputs, labels = model(**BATCH), BATCH["labels"][:, int(kind == "prefix") :]
    guesses = outputs.logits[:, -labels.shape[1] - 1 : -1].argmax(-1)
    task = TransformersTask(model, compute_metrics=lambda found, _: seen.extend(found) or {})
    (metrics,) = quiet_fitter().validate(task, batches("llama", 5, 2), verbose=False)
    assert metrics["val_perplexity"] == pytest.approx(math.exp(outputs.loss.item()), rel=1e-5)
    assert seen == [guess[row != -100].tolist() for guess, row in zip(guesses, labels, strict=True)]
    right = (guesses == labels)[labels != -100].float().mean().item()
    assert metrics["val_accuracy"] == pytest.approx(right)


def test_a_prefix_keeps_its_cache_when_layers_are_recomputed():
    task = TransformersTask(adapted("prefix"), SGD)
    again = ActivationCheckpointing({type(tiny("llama").model.layers[0])})
    quiet_fitter(max_steps=1, callbacks=again).fit(task, [BATCH])
    assert_same_weights(task.model, stepped(adapted("prefix")), within=1e-5)


def test_a_run_whose_optimizer_had_the_base_resumes():
    class WithBase(TransformersTask):
        def _parameters_to_train(self):
            return list(self.parameters())

    def train(kind, path=None, **limit):
        task = kind(adapted("lora"), SGD, scheduler=torch.optim.lr_scheduler.ConstantLR)
        (fitter := quiet_fitter(**limit)).fit(task, batches("llama", 6, 2), ckpt_path=path)
        fitter.save_checkpoint("old.ckpt")
        return task

    unbroken = train(WithBase, max_steps=3)
    train(WithBase, max_steps=1)
    assert_same_weights(train(TransformersTask, "old.ckpt", max_steps=3), unbroken)


def test_merging_needs_weights_to_merge_into():
    with pytest.raises(ValueError, match="merge=True needs an adapter"):
        TransformersTask(adapted("prompt")).save_pretrained("merged", merge=True)
    assert not os.path.exists("merged")
