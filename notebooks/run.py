"""Executes notebooks, and fails if a cell does. With --save, stores their outputs."""

import argparse
import time
from pathlib import Path

import nbclient
import nbformat

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("notebooks", nargs="+")
parser.add_argument("--save", action="store_true")
arguments = parser.parse_args()

for path in arguments.notebooks:
    start, notebook = time.perf_counter(), nbformat.read(path, as_version=4)
    # As in Jupyter, the working directory is the notebook's.
    nbclient.execute(notebook, cwd=str(Path(path).parent), timeout=600, record_timing=False)
    print(f"{path}: {time.perf_counter() - start:.0f} s", flush=True)
    if arguments.save:
        for cell in notebook.cells:
            if cell.cell_type == "code":  # Warnings are about the machine that ran it.
                cell.outputs = [out for out in cell.outputs if out.get("name") != "stderr"]
        nbformat.write(notebook, path)
