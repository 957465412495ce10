"""The loops: plain functions over a `Run`. Start reading at `train.py`."""
