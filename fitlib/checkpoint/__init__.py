"""What a checkpoint holds, which file `ckpt_path` means, and how a run comes back from it.

- Saving: contents.py puts a checkpoint together from parts.py. plain.py makes its values safe to
  load, and credentials.py keeps secrets out. stopping.py keeps the state in which the loop stopped.
- Finding: finding.py answers `ckpt_path` and picks the earlier run, choosing.py picks the file in
  its folder, and opening.py reads that. folders.py gives a run folders of its own.
- Resuming: restore.py loads the state, and replay.py repeats the opening hooks.
  numbers.py and settings.py tell what training has changed from what the user's code has.
- Weights alone: weights.py builds a module from a checkpoint, and warm_start.py loads into one.

docs/reference/checkpoint-format.md describes the file.
"""
