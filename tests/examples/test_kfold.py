import re


def test_each_fold_trains_and_is_found_again(run_example):
    first, again = (run_example("kfold.py", "--folds", 3) for _ in range(2))
    folds = re.findall(r"Fold \d: ([\d.]+)% after (\d+) epochs", first)
    assert [float(score) > 90 and 5 < int(epochs) < 50 for score, epochs in folds] == [True] * 3
    for fold in range(3):
        assert f"Using the weights in lightning_logs/version_{fold}/checkpoints/epoch" in first
        assert f"Resuming from lightning_logs/version_{fold}/checkpoints/last.ckpt" in again
    assert re.findall("Fold.*", again) == re.findall("Fold.*", first)
