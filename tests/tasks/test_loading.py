"""Models that are built on the meta device, and loaded from a folder when the Fitter starts."""

import os
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from fitlib import seed_everything
from fitlib.callbacks import ModelCheckpoint
from fitlib.tasks import TransformersTask, pretrained
from fitlib.testing.suite.toys import assert_same_weights, quiet_fitter, weights
from fitlib_strategies import CheckpointError
from fitlib_strategies.io import storage
from tests.checks import SGD, also_sharded
from tests.tasks.tiny_models import batches, collate, samples, tiny


def on_meta(model, folder, lora=False):
    model.should_save_on_this_rank = bool  # each rank writes a folder for itself
    model.save_pretrained(folder, max_shard_size="4KB")
    with torch.device("meta"):
        empty = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(folder))
        return (
            peft.get_peft_model(empty, peft.LoraConfig(target_modules=["q_proj"]))
            if lora
            else empty
        )


@also_sharded
@pytest.mark.parametrize("family", ["llama", pytest.param("experts", marks=pytest.mark.heavy)])
def test_it_trains_and_exports_as_the_whole_model_does(on, family):
    model = tiny(family, tie_word_embeddings=True)
    task = TransformersTask(on_meta(model, f"from-{on.rank}"), SGD)
    fitter = on.fitter(max_steps=1, accumulate_grad_batches=3)
    fitter.fit(task, batches(family, 5, 2))
    with mock.patch.object(pretrained._OnDisk, "_SMALL", 64):  # as a large model's copies are
        task.save_pretrained("trained", max_shard_size="4KB")
    assert len(list(Path("trained").glob("*.safetensors"))) > 2
    born = {type(each).__name__ for each in task.parameters()}
    assert born == {"ShardedParameter" if fitter.strategy.lockstep else "Parameter"}

    model(**collate(samples(family, 5))).loss.backward()
    SGD(model.parameters()).step()
    loaded = hf.AutoModelForCausalLM.from_pretrained("trained")
    assert_same_weights(loaded, model, within=1e-5)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


@pytest.mark.heavy
@also_sharded
def test_adapters_on_such_a_base_resume_from_a_small_checkpoint(on):
    def train(name, path=None):
        seed_everything(0, verbose=False)
        task = TransformersTask(on_meta(tiny("llama"), f"from-{on.rank}", lora=True), lr=0.1)
        saver = ModelCheckpoint(
            name, "{step}", None, False, None, -1, every_n_train_steps=1, trainable_only=True
        )
        on.fitter(max_steps=2, callbacks=saver).fit(task, batches("llama", 8, 2), ckpt_path=path)
        task.save_pretrained(f"{name}-merged", merge=True)
        return weights(hf.AutoModelForCausalLM.from_pretrained(f"{name}-merged"))

    unbroken = train("first")
    assert_same_weights(train("second", "first/step=1.ckpt"), unbroken)
    assert all("lora_" in name for name in torch.load("first/step=1.ckpt")["state_dict"])
    changed = [k for k, v in tiny("llama").state_dict().items() if not torch.equal(v, unbroken[k])]
    assert changed == [f"model.layers.{i}.self_attn.q_proj.weight" for i in (0, 1)]


def test_what_was_changed_on_the_meta_device_holds_or_is_refused():
    model = tiny("llama")
    empty, batch = on_meta(model, "from"), collate(samples("llama", 2))
    for each in (model, empty):
        each.model.layers[0].mlp.act_fn = torch.nn.Tanh()
        each.model.norm.variance_epsilon = 0.5
    (task := TransformersTask(empty)).configure_model()
    torch.testing.assert_close(task(**batch).logits, model(**batch).logits)

    empty.lm_head = torch.nn.Linear(empty.config.hidden_size, 3, bias=False, device="meta")
    with pytest.raises(ValueError, match="The layer lm_head was changed on the meta device"):
        TransformersTask(empty).configure_model()


@pytest.mark.parametrize("damage", ["deleted", "cut", "emptied"])
def test_a_damaged_folder_is_named_and_nothing_trains(damage):
    task = TransformersTask(on_meta(tiny("llama"), "from"))
    file = sorted(Path("from").glob("*.safetensors"))[2]
    words = file.name
    if damage == "deleted":
        file.unlink()
    elif damage == "cut":
        os.truncate(file, file.stat().st_size - 8)
    else:
        words, _ = (tensors := {k: v.clone() for k, v in load_file(file).items()}).popitem()
        save_file(tensors, file, {"format": "pt"})
    with pytest.raises((CheckpointError, OSError), match=words):
        quiet_fitter(max_steps=1).fit(task, batches("llama", 2, 2))
    assert all(each.is_meta for each in task.parameters())


@pytest.mark.parametrize("layer", ["model.embed_tokens", "model.norm", "lm_head"])
def test_no_weight_outside_the_blocks_may_be_missing_either(layer):
    name = f"{layer}.weight"
    task = TransformersTask(on_meta(tiny("llama", tie_word_embeddings=False), "from"))
    for file in Path("from").glob("*.safetensors"):
        kept = {k: v.clone() for k, v in load_file(file).items() if k != name}
        save_file(kept, file, {"format": "pt"})
    with pytest.raises(CheckpointError, match=f"lacks weights of LlamaForCausalLM: {name}"):
        task.configure_model()


def test_another_tasks_head_and_pooler_start_at_random():
    (source := tiny("bert")).save_pretrained("from")
    with torch.device("meta"):
        empty = hf.BertForSequenceClassification(hf.AutoConfig.from_pretrained("from"))
    (task := TransformersTask(empty)).configure_model()
    assert_same_weights(task.model.bert.encoder, source.bert.encoder)
    assert task.model.classifier.weight.std() > 0


@pytest.mark.parametrize("sizes", [("4KB", "4KB"), ("4KB", "1GB"), ("1GB", "4KB")])
def test_a_folder_has_one_exports_weights_wherever_the_next_is_cut_off(sizes, monkeypatch):
    def checked(change):
        def change_and_check(*paths):
            change(*paths)
            found = weights(hf.AutoModelForCausalLM.from_pretrained("out"))
            seen.append([all(map(torch.equal, found.values(), w.values())) for w in (old, new)])

        return change_and_check

    task, seen = TransformersTask(tiny("llama")), []
    task.save_pretrained("out", max_shard_size=sizes[0])
    old = weights(task.model)
    for parameter in task.parameters():
        parameter.data += 1
    new = weights(task.model)
    for name in ("copy", "remove"):
        monkeypatch.setattr(storage, name, checked(getattr(storage, name)))
    task.save_pretrained("out", max_shard_size=sizes[1])
    assert all(map(any, seen))
    assert seen[-1] == [False, True]
    saved = [name for file in Path("out").glob("*.safetensors") for name in load_file(file)]
    assert sorted(saved) == sorted(new)


def test_a_model_that_has_weights_takes_no_others():
    with pytest.raises(ValueError, match="for a model without weights"):
        TransformersTask(tiny("llama"), pretrained="folder")
