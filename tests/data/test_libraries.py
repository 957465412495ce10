"""Hugging Face's streams, WebDataset and PyTorch Geometric, as their users write them."""

import pytest
import torch
from torch.utils.data import DataLoader

from fitlib import FitModule
from fitlib.testing.suite.toys import quiet_fitter
from tests.data.kinds import Data, fit, hugging_face, write_tars
from tests.data.test_counting import weights_of
from tests.data.test_every_sample_once import check
from tests.data.test_sources import Recorder, seen

heavy = pytest.mark.heavy


@pytest.mark.parametrize(
    "kind", ["hf", "hf unseeded", "hf shuffled torchdata", "web", "web loader"]
)
def test_stops_in_one_process(kind):
    check(kind, 0, most_ranks=1)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=heavy)])
@pytest.mark.parametrize("kind", ["hf shuffled", "web", pytest.param("web loader", marks=heavy)])
def test_each_epoch_has_a_new_order(kind, workers):
    got, _ = fit(1, Data(kind, workers=workers, persistent=workers > 0), max_epochs=3)
    orders = {tuple(number for e, _, number, _ in got if e == epoch) for epoch in range(3)}
    assert [sorted(order) for order in orders] == [list(range(24))] * 3


def test_a_hugging_face_stream_without_a_buffer_resumes_without_a_replay_and_stays_whole():
    loaded = []
    stream = hugging_face(24).map(lambda row: loaded.append(row["id"]) or row)
    first = quiet_fitter(max_steps=9)
    first.fit(Recorder(), DataLoader(stream, 2))
    first.save_checkpoint("nine.ckpt")
    loaded.clear()
    quiet_fitter(max_epochs=1).fit(Recorder(), DataLoader(stream, 2), ckpt_path="nine.ckpt")
    assert loaded == list(range(18, 24))
    assert len(list(stream)) == 24


@pytest.mark.parametrize("stage", ["shards", "detshuffle", "resampled"])
def test_webdatasets_other_shuffles_follow_seed_and_epoch(stage):
    import webdataset

    def orders():
        torch.manual_seed(0)
        options = {"shardshuffle": 6 if stage == "shards" else False, "seed": 1}
        stream = webdataset.WebDataset(
            "shard-{0..5}.tar", resampled=stage == "resampled", **options
        )
        if stage == "detshuffle":
            stream = stream.compose(webdataset.detshuffle(8))
        stream = stream.decode().map(lambda sample: sample["cls"]).with_epoch(24)
        stages = list(stream.pipeline)
        batches = seen(DataLoader(stream, 24))
        assert stream.pipeline == stages
        return batches

    write_tars(24)
    first, second = orders()
    assert first != second
    assert orders() == [first, second]


def graphs(count=7):
    from torch_geometric.data import Data

    edges = torch.tensor([[0, 1], [1, 0]])
    return [Data(x=torch.full((2 + i, 1), float(i)), edge_index=edges) for i in range(count)]


@heavy
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_batch_of_graphs_weighs_its_graphs():
    from torch_geometric import loader

    assert weights_of(loader.DataLoader(graphs(), 4)) == [4, 3]
    assert weights_of(list(loader.DataLoader(graphs(), 4))) == [4, 3]
    assert weights_of(loader.DataListLoader(graphs(), 4)) == [4, 3]


@heavy
@pytest.mark.parametrize("workers", [0, 2])
def test_a_node_loader_gives_what_it_gives_a_for_loop(workers):
    from torch_geometric.data import Data
    from torch_geometric.loader import NodeLoader
    from torch_geometric.sampler import BaseSampler, SamplerOutput

    class NextNode(BaseSampler):  # PyG's own samplers need a compiled extension
        sample_from_edges = None

        def sample_from_nodes(self, index, **_):
            count = len(index.node)
            nodes = torch.cat([index.node, (index.node + 1) % 7])
            seeds = torch.arange(count)
            return SamplerOutput(nodes, seeds + count, seeds, None, metadata=(index.input_id, None))

    class Features(FitModule):
        def predict_step(self, batch):
            return batch.x.flatten()

    graph = Data(x=torch.arange(7.0)[:, None], edge_index=torch.zeros(2, 0, dtype=torch.long))
    loader = NodeLoader(
        graph, NextNode(), batch_size=4, num_workers=workers, filter_per_worker=False
    )
    got = quiet_fitter().predict(Features(), loader)
    assert [each.tolist() for each in got] == [batch.x.flatten().tolist() for batch in loader]
    assert weights_of(loader) == [4, 3]


@pytest.mark.parametrize("kind", ["hf", "hf shuffled"])
def test_a_checkpoint_from_a_release_that_did_not_set_a_streams_epoch(kind, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(type(hugging_face(6)), "set_epoch", lambda *_: None)
        before, _ = fit(1, Data(kind), max_steps=15)
    checkpoint = torch.load("stop.ckpt")
    for name in ("untold", "checksum", "start", "decided"):
        del checkpoint["fitlib"]["ranks"][0]["data"][0][name]
    torch.save(checkpoint, "stop.ckpt")
    after = fit(1, Data(kind), True, max_steps=18)[0] + fit(1, Data(kind), True, max_epochs=2)[0]
    assert sorted(number for e, _, number, _ in before + after if e == 1) == list(range(24))


@pytest.mark.parametrize("kind", ["hf shuffled", "web", "stream"])
def test_epochs_that_are_cut_short_and_start_over_are_not_replayed(kind, capsys):
    fit(1, Data(kind), max_epochs=1, limit_train_batches=3)
    assert len(fit(1, Data(kind), True, max_epochs=2, limit_train_batches=3)[0]) == 6
    assert "Replaying" not in capsys.readouterr().out
