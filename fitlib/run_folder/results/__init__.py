"""Read, compare and draw what runs have left in their folders.

listing.py finds the folders, and a `LoggedRun` (run.py) reads one. comparison.py makes the table of
several runs, curves.py their charts, and report.py a page of both. `import fitlib` leaves them out.
"""
