"""A small program for each library that is built on Lightning. `ecosystem.py` runs them.

Each fits, predicts, saves and loads, and returns the predictions from before and after loading.
A batch holds all the data where the library shuffles, since fitlib's shuffled order is another.
"""

import random

import numpy as np
import torch

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
WAVE = (np.sin(np.arange(48) / 3) + 2).astype("float32")


def seed(number=0):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def darts():
    from darts import TimeSeries
    from darts.models import NBEATSModel

    sizes = {"num_stacks": 2, "num_layers": 2, "layer_widths": 16, "batch_size": 64}
    model = NBEATSModel(8, 2, n_epochs=20, random_state=0, pl_trainer_kwargs=dict(QUIET), **sizes)
    model.fit(series := TimeSeries.from_values(WAVE), val_series=series)
    model.save("model.pt")
    return [each.predict(4).values() for each in (model, NBEATSModel.load("model.pt"))]


def pytorch_forecasting():
    import lightning
    import pandas as pd
    from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet

    frame = pd.DataFrame({"time": np.arange(48), "y": WAVE, "series": "a"})
    lengths = {"max_encoder_length": 8, "max_prediction_length": 2}
    data = TimeSeriesDataSet(
        frame, "time", "y", ["series"], time_varying_unknown_reals=["y"], **lengths
    )
    loader = data.to_dataloader(train=False, batch_size=16)
    model = TemporalFusionTransformer.from_dataset(
        data, hidden_size=4, dropout=0.0, optimizer="sgd"
    )
    trainer = lightning.Trainer(max_epochs=3, gradient_clip_val=0.1, **QUIET)
    trainer.fit(model, loader, loader)
    path = trainer.checkpoint_callback.best_model_path
    loaded = TemporalFusionTransformer.load_from_checkpoint(path, weights_only=False)
    return [each.predict(loader, trainer_kwargs=dict(QUIET)) for each in (model, loaded)]


def neuralforecast():
    import pandas as pd
    from neuralforecast import NeuralForecast
    from neuralforecast.models import MLP

    frame = pd.DataFrame({"unique_id": "a", "ds": np.arange(48), "y": WAVE})
    network = MLP(2, 8, hidden_size=16, max_steps=20, windows_batch_size=None, **QUIET)
    model = NeuralForecast([network], freq=1)
    model.fit(frame, val_size=4)
    model.save("saved", overwrite=True)
    return [each.predict()["MLP"].to_numpy() for each in (model, NeuralForecast.load("saved"))]


def gluonts():
    from pathlib import Path

    from gluonts.dataset.common import ListDataset
    from gluonts.model.predictor import Predictor
    from gluonts.torch import SimpleFeedForwardEstimator
    from gluonts.transform import ValidationSplitSampler

    data = ListDataset([{"start": "2020-01-01", "target": WAVE}], freq="D")
    options = {
        "batch_size": 4,
        "num_batches_per_epoch": 5,
        "train_sampler": ValidationSplitSampler(min_future=2),
    }
    estimator = SimpleFeedForwardEstimator(
        2, 8, trainer_kwargs=QUIET | {"max_epochs": 4}, **options
    )
    model = estimator.train(data, data)
    (folder := Path("saved")).mkdir()
    model.serialize(folder)
    return [next(iter(each.predict(data))).mean for each in (model, Predictor.deserialize(folder))]


def pytorch_tabular():
    import pandas as pd
    from pytorch_tabular import TabularModel
    from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
    from pytorch_tabular.models import CategoryEmbeddingModelConfig

    frame = pd.DataFrame({"a": WAVE, "b": WAVE[::-1], "y": WAVE**2})
    model = TabularModel(
        data_config=DataConfig(target=["y"], continuous_cols=["a", "b"]),
        model_config=CategoryEmbeddingModelConfig(task="regression", layers="8"),
        optimizer_config=OptimizerConfig(optimizer="SGD"),
        trainer_config=TrainerConfig(
            batch_size=64, max_epochs=10, accelerator="cpu", progress_bar="none"
        ),
    )
    model.fit(frame, frame)
    model.save_model("saved")
    return [each.predict(frame).to_numpy() for each in (model, TabularModel.load_model("saved"))]


def scvi_tools():
    import anndata
    import lightning
    import scvi

    class SameNoise(lightning.Callback):
        """Sorts each shuffled batch and seeds it, so that each cell gets the same noise."""

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            order = np.lexsort(batch["X"].numpy().T)
            batch.update({name: values[order] for name, values in batch.items()})
            seed(trainer.current_epoch)

    scvi.settings.seed = 0
    cells = anndata.AnnData(np.random.poisson(3, (64, 20)).astype("float32"))
    scvi.model.SCVI.setup_anndata(cells)
    model = scvi.model.SCVI(cells, n_hidden=8, n_latent=2)
    model.train(10, train_size=0.75, check_val_every_n_epoch=1, callbacks=[SameNoise()], **QUIET)
    assert len(model.history["elbo_validation"]) == 10
    model.save("saved")
    loaded = scvi.model.SCVI.load("saved", cells)
    return [each.get_latent_representation() for each in (model, loaded)]


def chemprop():
    import lightning
    from chemprop import data, models, nn

    names = ["C", "CC", "CCO", "CCN", "CCCC", "c1ccccc1", "CC(=O)O", "CCCl"]
    points = [data.MoleculeDatapoint.from_smi(name, np.array([len(name) / 4])) for name in names]
    loader = data.build_dataloader(data.MoleculeDataset(points), batch_size=4, shuffle=False)
    parts = nn.BondMessagePassing(d_h=16), nn.MeanAggregation(), nn.RegressionFFN(input_dim=16)
    model, trainer = models.MPNN(*parts), lightning.Trainer(max_epochs=6, **QUIET)
    trainer.fit(model, loader, loader)
    loaded = models.MPNN.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    return [torch.cat(trainer.predict(each, loader)) for each in (model, loaded)]


def pyannote_audio():
    import lightning
    from pyannote.audio import Model
    from pyannote.audio.models.segmentation import PyanNet
    from pyannote.audio.tasks import VoiceActivityDetection
    from pyannote.core import Annotation, Segment, Timeline
    from pyannote.database.protocol import SpeakerDiarizationProtocol
    from scipy.io import wavfile

    sound = torch.randn(1, 1, 32000) / 10
    wavfile.write("noise.wav", 16000, sound.flatten().numpy())
    speech = Annotation("noise")
    speech[Segment(0.5, 1.2)] = "someone"

    class OneFile(SpeakerDiarizationProtocol):
        name = "Noise.SpeakerDiarization.OneFile"

        def train_iter(self):
            whole = Timeline([Segment(0, 2)], "noise")
            names = {"uri": "noise", "database": "Noise", "scope": "file", "audio": "noise.wav"}
            yield names | {"annotation": speech, "annotated": whole}

        def development_iter(self):
            return ({**each, "subset": "development"} for each in self.train_iter())

    task = VoiceActivityDetection(OneFile(), duration=0.5, batch_size=2, num_workers=0)
    model = PyanNet(lstm={"hidden_size": 4, "num_layers": 1}, linear={"hidden_size": 4}, task=task)
    trainer = lightning.Trainer(max_epochs=2, logger=False, **QUIET)
    trainer.fit(model)
    loaded = Model.from_pretrained(trainer.checkpoint_callback.best_model_path)
    return [each.eval()(sound).detach() for each in (model, loaded)]


def lightly():
    import pytorch_lightning
    from lightly.utils.benchmarking import LinearClassifier, MetricCallback

    def classifier():
        return LinearClassifier(torch.nn.Linear(6, 8), 16, feature_dim=8, num_classes=3, topk=(1,))

    x = torch.randn(48, 6)
    loader = torch.utils.data.DataLoader(list(zip(x, x[:, :3].argmax(1), strict=True)), 16)
    model, metrics = classifier(), MetricCallback()
    trainer = pytorch_lightning.Trainer(max_epochs=4, callbacks=[metrics], **QUIET)
    trainer.fit(model, loader, loader)
    assert len(metrics.val_metrics["val_top1"]) == 4
    saved = torch.load(trainer.checkpoint_callback.best_model_path)
    (loaded := classifier()).load_state_dict(saved["state_dict"])
    return [each.eval()(x).detach() for each in (model, loaded)]


def optuna_integration():
    import lightning
    import optuna
    from optuna_integration import PyTorchLightningPruningCallback

    x = torch.randn(32, 2)
    loader, fitted = torch.utils.data.DataLoader(x, 8), []

    class Line(lightning.LightningModule):
        def __init__(self, lr):
            super().__init__()
            self.save_hyperparameters()
            self.net = torch.nn.Linear(2, 1)

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch, batch_idx):
            return (self(batch) - batch.sum(1, True)).square().mean()

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.training_step(batch, batch_idx))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.hparams.lr)

    def objective(trial):
        seed()
        pruning = PyTorchLightningPruningCallback(trial, "val_loss")
        trainer = lightning.Trainer(max_epochs=3, callbacks=[pruning], **QUIET)
        trainer.fit(Line([0.05, 0.001, 0.1][trial.number]), loader, loader)
        fitted.append(trainer)
        return trainer.callback_metrics["val_loss"].item()

    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=1))
    study.optimize(objective, n_trials=3)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED", "COMPLETE"]
    trainer = fitted[-1]
    loaded = Line.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    return [torch.cat(trainer.predict(each, loader)) for each in (trainer.lightning_module, loaded)]


PROGRAMS = {
    program.__name__.replace("_", "-"): program
    for program in (
        *(darts, pytorch_forecasting, neuralforecast, gluonts, pytorch_tabular, scvi_tools),
        *(chemprop, pyannote_audio, lightly, optuna_integration),
    )
}
