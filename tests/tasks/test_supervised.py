import pytest
import torch
from sklearn import metrics as sk
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassF1Score

from fitlib.tasks import Supervised, WarmupLR
from fitlib.testing.suite.oracle import WITHIN, chunks, plain_loop
from fitlib.testing.suite.toys import assert_same_weights, loader, network, quiet_fitter
from tests.checks import SGD, also_sharded, assert_resumes_exactly, seeded


def classifier(dropout=0.0):
    return seeded(lambda: nn.Sequential(nn.Linear(4, 8), nn.Dropout(dropout), nn.Linear(8, 3)))


def labelled(count, seed=0):
    inputs = seeded(lambda: torch.randn(count, 4), seed)
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


def accuracy(outputs, targets):
    return (outputs.argmax(1) == targets).float().mean()


@also_sharded
@pytest.mark.parametrize("as_instance", [False, True])
def test_class_weights_and_ignored_labels_give_the_update_of_one_big_batch(on, as_instance):
    loss_fn = nn.CrossEntropyLoss(torch.tensor([0.1, 1.0, 7.0]), ignore_index=1)
    data, model = DataLoader(labelled(26), 3), classifier()
    task = Supervised(model, loss_fn, SGD(model.parameters()) if as_instance else SGD)
    on.fitter(max_epochs=1, accumulate_grad_batches=4 // on.ranks).fit(task, data)

    expected = plain_loop(
        chunks(list(data), 4), classifier(), lambda net, batch: loss_fn(net(batch[0]), batch[1])
    )
    assert_same_weights(model, expected, within=WITHIN)


def test_metrics_are_exact_for_each_named_loader_and_the_training_set_is_in_eval_mode(on):
    sets = {"val": labelled(3, seed=1), "train": labelled(23)}  # the first leaves a rank idle
    metrics = {"accuracy": accuracy, "f1": MulticlassF1Score(3)}
    task = Supervised(classifier(dropout=0.5), F.cross_entropy, SGD, metrics)
    train, keys = DataLoader(sets["train"], 4, shuffle=True), list(task.state_dict())
    fitter = on.fitter(max_epochs=2)
    fitter.fit(task, train, {"val": DataLoader(sets["val"], 4), "train": train})

    assert list(task.state_dict()) == keys
    for name, data in sets.items():
        inputs, labels = data.tensors
        outputs = task.eval()(inputs).detach()
        expected = {
            "loss": float(F.cross_entropy(outputs, labels)),
            "accuracy": sk.accuracy_score(labels, outputs.argmax(1)),
            "f1": sk.f1_score(labels, outputs.argmax(1), average="macro"),
        }
        found = {key: float(fitter.callback_metrics[f"{name}_{key}"]) for key in expected}
        assert found == pytest.approx(expected, abs=1e-6)


def test_a_new_rate_reaches_an_optimizer_that_has_met_a_scheduler():
    model = classifier()
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.3}]
    optimizer = torch.optim.SGD(groups, 0.1)
    task = Supervised(model, F.cross_entropy, optimizer, scheduler=lambda it: WarmupLR(it, 2, 4))
    task.configure_optimizers()  # as `lr_find` does
    task.lr = 0.02
    quiet_fitter(max_steps=2).fit(task, DataLoader(labelled(8), 4))
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.02, 0.06])


def test_loaders_in_a_list_are_numbered():
    task = Supervised(classifier(), F.cross_entropy, SGD, {"f1": MulticlassF1Score(3)})
    loaders = [DataLoader(labelled(9, seed), 4) for seed in (0, 1)]
    both = quiet_fitter().test(task, loaders, verbose=False)
    for i, each in enumerate(loaders):
        (alone,) = quiet_fitter().test(task, each, verbose=False)
        assert both[i] == {f"{name}/dataloader_idx_{i}": value for name, value in alone.items()}


class Difference(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, first, second=0):
        return self.scale * (first - second)


@pytest.mark.parametrize(
    ("batch", "without_targets"),
    [
        (lambda a, b, y: (a - b, y), lambda a, b: a - b),
        (lambda a, b, y: [a, b, y], lambda a, b: [a - b]),
        (lambda a, b, y: {"image": a - b, "label": y}, lambda a, b: {"image": a - b}),
        (lambda a, b, y: {"second": b, "first": a, "y": y}, lambda a, b: {"second": b, "first": a}),
    ],
)
def test_batches_may_be_tuples_or_dicts(batch, without_targets):
    (a, b, y), task = torch.randn(3, 5), Supervised(Difference(), F.mse_loss, SGD)
    (result,) = quiet_fitter().validate(task, [batch(a, b, y)], verbose=False)
    assert result["val_loss"] == pytest.approx(F.mse_loss(a - b, y).item())
    for outputs in quiet_fitter().predict(task, [batch(a, b, y), without_targets(a, b)]):
        assert torch.equal(outputs, a - b)


def test_parsing_and_the_loss_can_be_overridden():
    class Swapped(Supervised):
        def parse_batch(self, batch):
            return batch[1], batch[0]

        def compute_loss(self, outputs, targets):
            return 3 * super().compute_loss(outputs, targets)

    task, data = Swapped(network(), F.mse_loss, SGD), list(loader())
    quiet_fitter(max_epochs=1).fit(task, [batch[::-1] for batch in data])
    expected = plain_loop(chunks(data, 1), loss=lambda net, b: 3 * F.mse_loss(net(b[0]), b[1]))
    assert_same_weights(task.model, expected, within=WITHIN)


@pytest.mark.parametrize(
    ("scheduler", "last"),
    [
        (lambda optimizer: StepLR(optimizer, 4, 0.5), 0.02 / 4),
        (lambda optimizer, total: WarmupLR(optimizer, 0, 2 * total), 0.02 / 2),
        (lambda optimizer: {"scheduler": StepLR(optimizer, 1, 0.1)}, 0.02 / 100),
        (lambda each: {"scheduler": ReduceLROnPlateau(each), "monitor": "val_loss"}, 0.02),
    ],
)
def test_a_scheduler_steps_per_update_unless_it_comes_in_a_dict(scheduler, last):
    fitter = quiet_fitter(max_epochs=2)
    task = Supervised(network(), F.mse_loss, SGD, scheduler=scheduler, lr=0.02)
    fitter.fit(task, loader(), loader())
    assert fitter.optimizers[0].param_groups[0]["lr"] == pytest.approx(last)


def test_it_resumes_exactly(on):
    def build():
        model, train = classifier(dropout=0.3), DataLoader(labelled(14), 3, shuffle=True)
        optimizer, metrics = torch.optim.Adam(model.parameters()), {"f1": MulticlassF1Score(3)}
        task = Supervised(model, F.cross_entropy, optimizer, metrics)
        return task, [train, {"val": DataLoader(labelled(5, 1), 2), "train": train}], []

    assert_resumes_exactly(on, build, every=3, val_check_interval=2)


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"model": "resnet"}, "must be a torch.nn.Module"),
        ({"loss_fn": nn.MSELoss}, "must be a function of outputs and targets"),
        ({"loss_fn": nn.MSELoss(reduction="sum")}, "must give the mean"),
        ({"optimizer": "adam"}, "must be an optimizer"),
        ({"optimizer": SGD(network().parameters())}, "none of the model's parameters"),
        ({"scheduler": StepLR(SGD(network().parameters()), 1)}, "a function that builds"),
        ({"metrics": [accuracy]}, "must be a dict"),
        ({"metrics": {"f1": MulticlassF1Score}}, "must be a torchmetrics object"),
    ],
)
def test_bad_arguments_are_refused(changed, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Supervised(**{"model": network(), "loss_fn": F.mse_loss, "optimizer": SGD} | changed)


def test_a_batch_without_targets_is_named():
    with pytest.raises(ValueError, match=r"has the keys \['x'\].*override parse_batch"):
        quiet_fitter(max_steps=1).fit(
            Supervised(network(), F.mse_loss, SGD), [{"x": torch.ones(4)}]
        )
