"""Runs `jmoe-train` as `python -m jmoe.train`."""

from jmoe.train.cli import main

if __name__ == "__main__":
    main()
