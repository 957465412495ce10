"""Train a diffusion model to draw digits, and sample from an average of its weights."""

from itertools import pairwise
from pathlib import Path

import torch
from mnist import flag_parser, load_digits  # the example beside this one
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

from fitlib import FitModule, Fitter, seed_everything
from fitlib.callbacks import EMAWeightAveraging

LEVELS, WIDTH, PIXELS = 100, 256, 28 * 28


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, hidden: Tensor, condition: Tensor) -> Tensor:
        return hidden + self.down(nn.functional.silu(self.up(self.norm(hidden) + condition)))


class Denoiser(nn.Module):
    """Guesses the clean image from a noisy one, its level of noise and its digit."""

    def __init__(self) -> None:
        super().__init__()
        self.level, self.digit = nn.Linear(1, WIDTH), nn.Embedding(10, WIDTH)
        self.first, self.last = nn.Linear(PIXELS, WIDTH), nn.Linear(WIDTH, PIXELS)
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, noisy: Tensor, angles: Tensor, digits: Tensor) -> Tensor:
        hidden, condition = self.first(noisy), self.level(angles) + self.digit(digits)
        for block in self.blocks:
            hidden = block(hidden, condition)
        return self.last(hidden).tanh()


class Diffusion(FitModule):
    def __init__(self, average: EMAWeightAveraging) -> None:
        super().__init__()
        self.denoiser, self.average = Denoiser(), average
        # At each level, an image is the cosine of this angle times itself, plus the sine of noise.
        self.register_buffer("angles", torch.linspace(0, torch.pi / 2, LEVELS + 1)[:, None])

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, digits = 2 * batch[0].flatten(1) - 1, batch[1]
        angles = self.angles[torch.randint(1, LEVELS + 1, digits.shape, device=self.device)]
        noisy = angles.cos() * images + angles.sin() * torch.randn_like(images)
        loss = mse_loss(self.denoiser(noisy, angles, digits), images)
        self.log("loss", loss, prog_bar=True)
        return loss

    def forward(self, digits: Tensor, noise: Tensor) -> Tensor:
        """Go from pure noise to an image in ten jumps."""
        noisy, angles = noise, self.angles.flip(0)[:: LEVELS // 10]
        for now, following in pairwise(angles):
            images = self.denoiser(noisy, now.expand(len(digits), 1), digits)
            noise = (noisy - now.cos() * images) / now.sin()
            noisy = following.cos() * images + following.sin() * noise
        return (images.view(-1, 1, 28, 28) + 1) / 2

    def predict_step(self, digits: Tensor) -> Tensor:
        return self(digits, torch.randn(len(digits), PIXELS, device=self.device))

    def on_train_epoch_end(self) -> None:
        # The same noise in each epoch, from a generator of its own so that training is unchanged.
        noise = torch.randn(100, PIXELS, generator=torch.Generator().manual_seed(0))
        digits = torch.arange(10, device=self.device).repeat(10)
        with self.average.applied(), torch.no_grad():
            samples = self(digits, noise.to(self.device))
        self.loggers.log_image("samples", samples, columns=10)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def main() -> None:
    flags = flag_parser(__doc__, epochs=40, precision="32-true").parse_args()
    seed_everything(flags.seed)
    train, _ = load_digits(flags.data)

    average = EMAWeightAveraging(decay=0.995, module="denoiser", warmup=True)
    diffusion = Diffusion(average)
    fitter = Fitter(
        strategy=flags.strategy,
        devices=flags.devices,
        precision=flags.precision,
        max_epochs=flags.epochs,
        callbacks=[average],
        default_root_dir=flags.out,
    )
    loader = DataLoader(train, batch_size=50, shuffle=True, drop_last=True)
    fitter.fit(diffusion, loader, ckpt_path="last" if flags.resume else None)
    # `fit` has left the average in the module.
    rows = fitter.predict(diffusion, DataLoader(torch.arange(10).repeat(10), batch_size=10))

    if fitter.is_global_zero:
        grid = torch.cat([torch.hstack(list(row[:, 0])) for row in rows])
        path = Path(fitter.log_dir) / "samples.png"
        Image.fromarray((255 * grid.float()).byte().numpy()).save(path)
        print(f"Samples: {path}")


if __name__ == "__main__":
    main()
