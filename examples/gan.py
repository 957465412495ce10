"""Train a GAN to draw the digit that it is asked for, and write a grid of samples."""

from pathlib import Path

import torch
from mnist import flag_parser, load_digits  # the example beside this one
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import one_hot, softplus
from torch.optim import Adam
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

from fitlib import FitModule, Fitter, seed_everything

NOISE = 16


class GAN(FitModule):
    def __init__(self, loss: str = "logistic") -> None:
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.generator = nn.Sequential(
            *(nn.Linear(NOISE + 10, 128), nn.BatchNorm1d(128), nn.ReLU()),
            *(nn.Linear(128, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 28 * 28)),
        )
        self.discriminator = nn.Sequential(
            *(nn.Flatten(), nn.Linear(28 * 28, 256), nn.LeakyReLU(0.2), nn.Dropout(0.3)),
            *(nn.Linear(256, 128), nn.LeakyReLU(0.2), nn.Linear(128, 10)),
        )

    def forward(self, digits: Tensor, noise: Tensor | None = None) -> Tensor:
        if noise is None:
            noise = torch.randn(len(digits), NOISE, device=self.device, dtype=self.dtype)
        logits = self.generator(torch.cat([noise, 4 * one_hot(digits, 10)], dim=1))
        return (logits - 2).sigmoid().view(-1, 1, 28, 28)  # it starts dark, as most pixels are

    def realness(self, images: Tensor, digits: Tensor) -> Tensor:
        """Return the logit of "this is a real image of that digit"."""
        return self.discriminator(images).gather(1, digits[:, None])

    def gradient_penalty(self, real: Tensor, fake: Tensor, digits: Tensor) -> Tensor:
        """Return how far the discriminator's slope is from 1, between real and drawn images."""
        shares = torch.rand(len(real), 1, 1, 1, device=self.device)
        between = (shares * real + (1 - shares) * fake).requires_grad_()
        score = self.realness(between, digits).sum()
        (slopes,) = torch.autograd.grad(score, between, create_graph=True)
        return (slopes.flatten(1).norm(dim=1) - 1).square().mean()

    def training_step(self, batch: list[Tensor]) -> None:
        real, digits = batch
        generator_optimizer, discriminator_optimizer = self.optimizers()
        fake = self(digits)

        # minimize reaches only its optimizer's parameters, so no network has to be frozen.
        # It also applies the Fitter's accumulation and precision, steps and clears the gradients.
        wasserstein = self.hparams.loss == "wgan-gp"
        cost = nn.Identity() if wasserstein else softplus
        d_loss = cost(-self.realness(real, digits)).mean()
        d_loss = d_loss + cost(self.realness(fake.detach(), digits)).mean()
        if wasserstein:
            d_loss = d_loss + 10 * self.gradient_penalty(real, fake.detach(), digits)
        self.minimize(d_loss, discriminator_optimizer)

        g_loss = cost(-self.realness(fake, digits)).mean()
        self.minimize(g_loss, generator_optimizer)
        self.log_dict({"g_loss": g_loss, "d_loss": d_loss}, prog_bar=True)

    def on_train_epoch_end(self) -> None:
        for scheduler in self.lr_schedulers():  # in manual optimization, the module steps them
            scheduler.step()

        # The same noise in each epoch, from a generator of its own so that training is unchanged.
        noise = torch.randn(100, NOISE, generator=torch.Generator().manual_seed(0))
        digits = torch.arange(10, device=self.device).repeat(10)
        self.eval()
        with torch.no_grad():
            samples = self(digits, noise.to(self.device, self.dtype))
        self.train()
        self.loggers.log_image("samples", samples, columns=10)

    def configure_optimizers(self) -> tuple[list[Adam], list[LambdaLR]]:
        optimizers = [
            Adam(self.generator.parameters(), lr=1.5e-3, betas=(0.5, 0.99)),
            Adam(self.discriminator.parameters(), lr=3e-3, betas=(0.5, 0.99)),
        ]
        epochs = self.fitter.max_epochs
        return optimizers, [LambdaLR(each, lambda epoch: 1 - epoch / epochs) for each in optimizers]


def main() -> None:
    parser = flag_parser(__doc__, epochs=40, precision="bf16-mixed")
    parser.add_argument("--accumulate", type=int, default=2, help="batches per update (default: 2)")
    parser.add_argument(
        "--logger", nargs="+", default="csv", help="such as tensorboard (default: csv)"
    )
    parser.add_argument(
        "--loss", choices=["logistic", "wgan-gp"], default="logistic", help="default: %(default)s"
    )
    flags = parser.parse_args()
    seed_everything(flags.seed)
    train, _ = load_digits(flags.data)

    gan = GAN(flags.loss)
    fitter = Fitter(
        strategy=flags.strategy,
        devices=flags.devices,
        precision=flags.precision,
        accumulate_grad_batches=flags.accumulate,
        max_epochs=flags.epochs,
        logger=flags.logger,
        default_root_dir=flags.out,
    )
    loader = DataLoader(train, batch_size=50, shuffle=True, drop_last=True)
    fitter.fit(gan, loader, ckpt_path="last" if flags.resume else None)
    rows = fitter.predict(gan, DataLoader(torch.arange(10).repeat(10), batch_size=10))

    if fitter.is_global_zero:
        grid = torch.cat([torch.hstack(list(row[:, 0])) for row in rows])
        path = Path(fitter.log_dir) / "samples.png"
        Image.fromarray((255 * grid.float()).byte().numpy()).save(path)
        print(f"Samples: {path}")


if __name__ == "__main__":
    main()
