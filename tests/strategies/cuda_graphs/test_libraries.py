"""Steps that use torchmetrics and Transformers are replayed, and give the eager run's results."""

import pytest
import torch
import torchmetrics
import transformers
from torchmetrics import classification

from fitlib.testing.suite.oracle import WITHIN
from fitlib.testing.suite.toys import assert_same_weights, loader
from tests.strategies.cuda_graphs.runs import Noisy, mostly_replayed


def updated(self, scores, signs, stage):
    self.accuracy[stage].update(scores, signs)
    signs.zero_()
    self.log(f"{stage} accuracy", self.accuracy[stage], on_step=False, on_epoch=True)


def called(self, scores, signs, stage):
    self.accuracy[stage](scores, signs)
    self.log(f"{stage} accuracy", self.accuracy[stage], on_step=True, on_epoch=True)


def value_logged(self, scores, signs, stage):
    self.log(f"{stage} accuracy", self.accuracy[stage](scores, signs), reduce_fx=torch.max)
    self.log(f"{stage} so far", self.accuracy[stage].compute())


def keeping_its_inputs(self, scores, signs, stage):
    self.area[stage].update(scores, signs)
    self.log(f"{stage} area", self.area[stage], on_step=False, on_epoch=True)


def collection(self, scores, signs, stage):
    self.several[stage].update(scores, signs)
    self.log_dict(self.several[stage], on_step=False, on_epoch=True)


def values_of_a_collection(self, scores, signs, stage):
    self.log_dict(self.several[stage](scores, signs))


def scored(use, manual=False):
    class Scored(Noisy):
        automatic_optimization = not manual

        def __init__(self):
            super().__init__()

            def by_stage(make):
                return torch.nn.ModuleDict({stage: make(stage) for stage in ("fit", "val")})

            self.accuracy = by_stage(lambda _: classification.BinaryAccuracy())
            self.area = by_stage(lambda _: classification.BinaryAUROC())
            self.several = by_stage(
                lambda stage: torchmetrics.MetricCollection(
                    [classification.BinaryAccuracy(), classification.BinaryRecall()], prefix=stage
                )
            )

        def step(self, batch, stage):
            outputs = self.net(batch[0])
            use(self, outputs.sigmoid(), (batch[1] > 0).long(), stage)
            return (outputs - batch[1]).square().mean()

        def training_step(self, batch):
            loss = self.step(batch, "fit")
            return self.minimize(loss, self.optimizers()) if manual else loss

        def validation_step(self, batch):
            self.step(batch, "val")

    return Scored


USES = [updated, called, value_logged, keeping_its_inputs, collection, values_of_a_collection]


@pytest.mark.parametrize("use", USES)
def test_metric_objects_get_every_batch(gpu, use):
    fitter = gpu.compare(scored(use), "strict", loader(48), loader(48))
    assert mostly_replayed(fitter)
    assert mostly_replayed(fitter, "validation_step")
    assert any(name.startswith("val") for _, row in fitter.logger.rows for name in row)


def test_a_step_may_return_what_a_metric_object_has_returned(gpu):
    class Returning(scored(called)):
        def training_step(self, batch):
            accuracy = self.accuracy["fit"](batch[0][:, :1].sigmoid(), (batch[1] > 0).long())
            return {"loss": self.loss(batch), "accuracy": accuracy}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("returned", outputs["accuracy"])

    assert mostly_replayed(gpu.compare(Returning, "strict", loader(48), loader(8)))


def test_a_manual_step_may_call_a_metric_object(gpu):
    assert mostly_replayed(
        gpu.compare(scored(called, manual=True), "strict", loader(48), loader(8))
    )


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler looks at it
def test_a_compiled_step_may_call_a_metric_object(gpu):
    options = {
        "compile": {"backend": "aot_eager"},
        "num_sanity_val_steps": 0,
        "limit_val_batches": 0,
    }
    assert mostly_replayed(gpu.compare(scored(called), "strict", loader(48), loader(8), **options))


SMALL = {"vocab_size": 30, "hidden_size": 16, "intermediate_size": 16}
SMALL |= {"num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize("family", ["LlamaForCausalLM", "BertForMaskedLM"])
def test_a_transformers_model_may_get_an_attention_mask(gpu, family):
    class Masked(Noisy):
        kind = torch.optim.SGD

        def __init__(self):
            super().__init__()
            model = getattr(transformers, family)
            self.net = model(model.config_class(**SMALL))
            self.mean = torchmetrics.MeanMetric()  # the model's code names a `weight` too

        def loss(self, batch):
            self.mean((loss := self.net(**batch).loss).detach())
            return loss

    data = []
    for number, ids in enumerate(torch.randint(30, (10, 2, 6))):
        mask = torch.arange(6) < torch.tensor([[6], [6 - number % 3]])  # every third hides nothing
        labels = ids.masked_fill(~mask, -100)
        data.append({"input_ids": ids, "attention_mask": mask.long(), "labels": labels})
    eager, graphed = (gpu.fit(Masked, flag, data) for flag in (False, "strict"))
    assert mostly_replayed(graphed)
    assert_same_weights(graphed.model, eager.model, WITHIN)  # a mask may choose another kernel
