"""Cross-validate a classifier. The folds share their callbacks, which start afresh in each."""

import argparse
import statistics

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchmetrics.classification import BinaryAccuracy

from fitlib import FitDataModule, FitModule, Fitter, seed_everything
from fitlib.callbacks import EarlyStopping, ModelCheckpoint


class Rings(FitDataModule):
    """Points of two noisy rings. Its `fold` is a hyperparameter, so "last" tells folds apart."""

    def __init__(self, fold: int, folds: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        generator = torch.Generator().manual_seed(0)
        labels = torch.randint(2, (600,), generator=generator)
        directions = nn.functional.normalize(torch.randn(600, 2, generator=generator))
        points = directions * (1 + labels[:, None]) + 0.3 * torch.randn(600, 2, generator=generator)
        self.data = TensorDataset(points, labels)

    def part(self, *shifts: int) -> Subset:
        """Return the samples of the parts that come so many after this fold's own."""
        fold, folds = self.hparams.fold, self.hparams.folds
        return Subset(self.data, [i for i in range(len(self.data)) if (i - fold) % folds in shifts])

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.part(0), 200)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.part(1), 200)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.part(*range(2, self.hparams.folds)), 32, shuffle=True)


class Classifier(FitModule):
    def __init__(self, lr: float = 0.01) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 1), nn.Flatten(0))
        self.accuracy = BinaryAccuracy()

    def training_step(self, batch: list[Tensor]) -> Tensor:
        points, labels = batch
        return nn.functional.binary_cross_entropy_with_logits(self.net(points), labels.float())

    def validation_step(self, batch: list[Tensor]) -> None:
        points, labels = batch
        self.accuracy.update(self.net(points) > 0, labels)
        self.log("accuracy", self.accuracy)

    test_step = validation_step

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folds", type=int, choices=range(3, 11), default=5, help="(default: 5)")
    folds = parser.parse_args().folds

    # Neither needs a mode: the metric says that higher is better.
    saver = ModelCheckpoint(monitor="accuracy", save_last=True)
    callbacks = [EarlyStopping("accuracy", patience=4), saver]
    scores = []
    for fold in range(folds):
        seed_everything(fold)
        data = Rings(fold, folds)
        fitter = Fitter(
            max_epochs=50,
            callbacks=callbacks,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        # Run it again after a stop: each fold finds its own run, and a finished one trains no more.
        fitter.fit(module := Classifier(), data, ckpt_path="last")
        (result,) = fitter.test(module, datamodule=data, ckpt_path=fitter.log_dir, verbose=False)
        scores.append(result["accuracy"])
        fitter.print(f"Fold {fold}: {scores[-1]:.1%} after {fitter.current_epoch} epochs\n")
    fitter.print(f"Test accuracy: {statistics.mean(scores):.1%} ± {statistics.stdev(scores):.1%}")


if __name__ == "__main__":
    main()
