"""`python -m fitlib` is the `fitlib` command."""

from fitlib.cli.command import main

if __name__ == "__main__":
    main()
