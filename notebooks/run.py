"""Run a notebook in an empty folder, and print what its cells print."""

import argparse
import os
import tempfile

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config


def run(path):
    """The notebook at `path`, with fresh outputs."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        # Over TCP, any user of the machine could listen to the kernel.
        local = {"transport": "ipc", "ip": f"{folder}/kernel"} if os.name == "posix" else {}
        client = NotebookClient(
            notebook, timeout=900, record_timing=False, config=Config(KernelManager=local)
        )
        return client.execute(cwd=folder)


def printed(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return "".join(output.text for output in outputs if output.get("name") == "stdout")


def save(notebook, path):
    """Write the notebook without its warnings and progress bars, which belong to one machine."""
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    notebook.metadata.pop("widgets", None)
    nbformat.write(notebook, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebook")
    parser.add_argument("--save", action="store_true", help="store the new outputs in the file")
    arguments = parser.parse_args()
    result = run(arguments.notebook)
    print(printed(result), end="")
    if arguments.save:
        save(result, arguments.notebook)
