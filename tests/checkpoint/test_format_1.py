"""A mid-epoch checkpoint of format 1 must resume in every later release."""

import torch
from torch.nn import functional as F

from fitlib.testing.suite.toys import (
    MemoryLogger,
    assert_same_weights,
    loader,
    network,
    quiet_fitter,
)
from tests.fixtures.make_format_1 import PATH, Noisy, saver


def test_it_resumes_to_the_plain_loops_weights_and_metrics():
    net, batches, means = network(), list(loader()), []
    optimizer = torch.optim.Adam(net.parameters(), 0.1)
    torch.manual_seed(0)
    for _ in range(3):
        means.append(0.0)
        for inputs, targets in batches:
            optimizer.zero_grad()
            loss = F.mse_loss(net(inputs), targets) * torch.rand(())
            loss.backward()
            optimizer.step()
            means[-1] += loss.item() / len(batches)
        optimizer.param_groups[0]["lr"] *= 0.5

    module, logger = Noisy(), MemoryLogger()
    fitter = quiet_fitter(max_epochs=3, callbacks=[saver("out")], logger=logger)
    fitter.fit(module, loader(), ckpt_path=PATH)
    assert_same_weights(module.net, net, within=1e-5)  # other hardware may have made the file
    torch.testing.assert_close(logger.column("loss"), means[1:], rtol=0, atol=1e-5)


def test_plain_torch_opens_it():
    checkpoint = torch.load(PATH, weights_only=True)
    assert (checkpoint["epoch"], checkpoint["global_step"]) == (1, 6)
    assert checkpoint["fitlib"]["format_version"] == 1
    assert checkpoint["hyper_parameters"] == {"lr": 0.1, "dropout": 0.0}
