"""Lightning's own module and saver on an XLA device."""

import pytest
from torch.nn import functional as F

from fitlib.testing.suite.oracle import WITHIN, chunks, plain_loop
from fitlib.testing.suite.toys import assert_same_weights, loader, network, quiet_fitter
from tests.checks import SGD

pytestmark = [pytest.mark.xla, pytest.mark.filterwarnings("ignore:The dirpath has changed")]


def test_it_trains_exactly_resumes_and_leaves_files_that_lightning_opens():
    import lightning

    class Theirs(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, batch, batch_idx):
            devices.add((self.device.type, batch[0].device.type))
            return F.mse_loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return SGD(self.parameters())

    def fit(folder, path=None):
        options = {"every_n_train_steps": 1, "save_top_k": -1}
        saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", **options)
        limits = {"max_epochs": 1, "accumulate_grad_batches": 2}
        fitter = quiet_fitter(strategy="xla", enable_checkpointing=True, callbacks=saver, **limits)
        fitter.fit(module := Theirs(), loader(14), ckpt_path=path)
        return module

    devices = set()
    module = fit("first")
    assert devices == {("xla", "xla")}
    assert_same_weights(module.net, plain_loop(chunks(list(loader(14)), 2)), WITHIN)
    assert_same_weights(fit("second", "first/step=1.ckpt"), module)
    assert_same_weights(Theirs.load_from_checkpoint("first/step=2.ckpt"), module)
