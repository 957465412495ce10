"""Replicas and split tensors on four processes, with real Transformers models."""

import pytest
import torch
from torch import nn
from torch.utils.data import DistributedSampler

from fitlib import FitModule
from fitlib.callbacks import ActivationCheckpointing
from fitlib.testing.suite.oracle import WITHIN, chunks, plain_loop
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader
from fitlib_strategies import FSDPStrategy
from tests.strategies.sharded import test_weights as weights

on_a_mesh = pytest.mark.only("hsdp", "tensor_parallel")
four_processes = pytest.mark.only("hsdp")
MESHES = {
    "replicas": {"replicas": 2},
    "split": {"tensor_parallel": 2},
    "both": {"replicas": 2, "tensor_parallel": 2},
    "neither": {},
}
TOKENS = torch.randint(31, (24, 6), generator=torch.Generator().manual_seed(0))


def language_model(family="Llama", **changes):
    import transformers

    sizes = {"hidden_size": 12, "intermediate_size": 10, "num_hidden_layers": 2, "head_dim": 4}
    sizes |= {"vocab_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**sizes | changes, use_cache=False)
    return getattr(transformers, f"{family}ForCausalLM")(config)


def next_token_loss(model, batch):
    return model(input_ids=batch[0], labels=batch[0]).loss


def adam(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)


class Writer(FitModule):
    def __init__(self, *args, **changes):
        super().__init__()
        self.parts = nn.ModuleDict({"inner": language_model(*args, **changes)})

    def training_step(self, batch):
        return next_token_loss(self.parts["inner"], batch)

    def configure_optimizers(self):
        return adam(self)


def fit(on, mesh, module, steps, ckpt_path=None, **options):
    """Make updates of 4 rows each, and return the Fitter."""
    rows = mesh.get("tensor_parallel", 1)
    fitter = on.fitter(strategy=FSDPStrategy(**mesh), max_steps=steps, **options)
    fitter.fit(module, torch.utils.data.DataLoader(list(zip(TOKENS)), rows), ckpt_path=ckpt_path)
    return fitter


def plain(model, steps, clip=None):
    windows = chunks([[row[None]] for row in TOKENS], 4)[:steps]
    after = clip and (lambda net: nn.utils.clip_grad_norm_(net.parameters(), clip))
    return plain_loop(windows, model, next_token_loss, adam(model), after)


@four_processes
@pytest.mark.parametrize(
    ("mesh", "family", "changes"),
    [
        ("replicas", "Llama", {}),
        ("split", "Llama", {"attention_bias": True}),
        ("both", "Llama", {"tie_word_embeddings": True}),
        ("split", "Qwen3", {"vocab_size": 31}),
    ],
)
def test_a_language_model_takes_the_steps_of_a_plain_loop(on, mesh, family, changes):
    module, widths = Writer(family, **changes), set()
    mlp = module.parts["inner"].model.layers[0].mlp
    mlp.act_fn.register_forward_hook(lambda _, inputs, output: widths.add(output.shape[-1]))
    recomputing = [ActivationCheckpointing({type(mlp)})] if family == "Qwen3" else []
    fit(on, MESHES[mesh], module, 3, gradient_clip_val=0.5, callbacks=recomputing)
    expected = plain(language_model(family, **changes), 3, clip=0.5)
    assert_same_weights(module.parts["inner"], expected, WITHIN)
    assert widths == {10 // MESHES[mesh].get("tensor_parallel", 1)}


@four_processes
def test_a_checkpoint_moves_from_mesh_to_mesh_and_to_one_process(on):
    path = None
    for steps, name in enumerate(["split", "replicas", "both", "neither", "split"], 1):
        fit(on, MESHES[name], Writer(), steps, path).save_checkpoint(path := f"{steps}.ckpt")
    alone = Writer()
    fitter = on.fitter(strategy="cpu", devices=1, max_steps=6)
    fitter.fit(alone, torch.utils.data.DataLoader(list(zip(TOKENS)), 4), ckpt_path=path)
    assert_same_weights(alone.parts["inner"], plain(language_model(), 6), WITHIN)


@four_processes
@pytest.mark.parametrize(
    ("mesh", "build", "words"),
    [
        ({"replicas": 3}, Writer, "must divide the number of ranks, which is 4"),
        ({"tensor_parallel": 4}, Writer, "num_key_value_heads=2, which 4 does not divide"),
        ({"tensor_parallel": 2}, Regression, "Give the strategy a tensor_parallel_plan"),
        (
            {"tensor_parallel": 2, "tensor_parallel_plan": {"net.9": "colwise"}},
            Regression,
            '"net.9", which matches no layer',
        ),
        (
            {"tensor_parallel": 2, "tensor_parallel_plan": {"net.3": "colwise"}},
            Regression,
            "it has 1 outputs",
        ),
    ],
)
def test_what_cannot_be_split_is_refused_before_step_one(on, mesh, build, words):
    with on.raises(ValueError, words):
        fit(on, mesh, build(), 1)


@pytest.mark.only("tensor_parallel")
def test_data_that_is_sharded_by_process_is_refused(on):
    def data(module):
        return loader(sampler=DistributedSampler(range(16), 4, module.global_rank))

    module = Regression()
    module.train_dataloader = lambda: data(module)
    with on.raises(ValueError, "must get the same batches|data_group"):
        on.fitter(max_epochs=1).fit(module)


@on_a_mesh
@pytest.mark.parametrize(
    "touch", [weights.follow_by_assignment, weights.edit_through_views, weights.use_whole_weights]
)
def test_reading_and_changing_weights(on, touch):
    weights.assert_as_in_one_process(on, lambda: weights.Pair(touch, "step"))


@on_a_mesh
def test_a_penalty_on_the_weights(on):
    weights.assert_as_in_one_process(on, lambda: weights.Pair(weights.weight_penalty, "loss"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"replicas": 0}, "replicas=0 must be a whole number"),
        ({"tensor_parallel_plan": {"net": "colwise"}}, "needs tensor_parallel above 1"),
        ({"tensor_parallel": 2, "tensor_parallel_plan": {"net": "columnwise"}}, '"colwise"'),
        ({"tensor_parallel": 2, "tensor_parallel_plan": ["net"]}, "must map layers' names"),
    ],
)
def test_bad_arguments_are_named(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        FSDPStrategy(**options)
