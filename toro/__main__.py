"""The `toro` command: inspect, diff and convert files of weights."""

from __future__ import annotations

import argparse
import io
import json
import os
import sys
import traceback
from collections.abc import Sequence

from toro._core.errors import FormatError, ToroError
from toro._core.messages import printable
from toro._storage.archive import Stored
from toro._storage.names import leaves
from toro._storage.reading import check_tree, read_tree
from toro._storage.saving import parse_size, save_tree
from toro._storage.shards import KEPT_OPEN
from toro._storage.sources import open_source
from toro._weights.comparing import compare
from toro._weights.inventory import as_json, take_inventory

_OK, _DIFFERENT, _USAGE, _BAD_FILE, _UNREACHABLE, _FAILED = range(6)
_INTERRUPTED, _CLOSED_PIPE = 130, 141

_EXIT_CODES = """exit codes:
  0  success; for diff, the files hold the same
  1  diff found differences
  2  wrong arguments
  3  a file is damaged or is not weights, or the new format cannot hold it
  4  a file could not be found, read or written
  5  anything else, such as too little memory"""
_SOURCE = "a file, a folder, a shard index or hf://owner/name[@revision][/file]"


def _inspect(arguments: argparse.Namespace) -> int:
    with open_source(arguments.source, headers_only=not arguments.verify, lone_shard=True) as archive:
        inventory = take_inventory(archive)
        if arguments.verify:
            check_tree(archive.tree, archive.name)
    if arguments.json:
        print(
            json.dumps({**as_json(inventory), "verified": arguments.verify and inventory.checksums}, indent=2)
        )
        return _OK
    print(inventory)
    if arguments.verify:
        print(
            "All checksums match."
            if inventory.checksums
            else "The structure is sound. The data has no checksums."
        )
    return _OK


def _diff(arguments: argparse.Namespace) -> int:
    with open_source(arguments.a) as first, open_source(arguments.b) as second:
        found = compare(first, second)
    for line in found.lines:
        print(printable(line))
    summary = (
        f"{len(found.lines):,} of {found.compared:,} entries differ." if found.lines else "No differences."
    )
    if found.largest:
        summary += f" The largest difference is {found.largest[0]:g}, in {printable(found.largest[1])}."
    print(summary)
    return _DIFFERENT if found.lines else _OK


def _convert(arguments: argparse.Namespace) -> int:
    with open_source(arguments.input, arguments.keys) as archive:
        count = sum(type(leaf) is Stored for leaf in leaves(archive.tree).values())
        # Mapped, a model may be larger than memory. The save replaces files, and never writes into one.
        # But Windows cannot replace a mapped file, and each map holds a file open.
        mapped = sys.platform != "win32" and len(archive.blobs) < KEPT_OPEN
        tree = read_tree(archive.tree, archive.name, mmap=mapped)
    if len(arguments.keys or ()) == 1 and isinstance(tree.get(arguments.keys[0]), dict):
        tree = tree[arguments.keys[0]]  # a model's names must lose the key that they were kept under
    metadata, entries = archive.metadata, leaves(tree)
    to_npy = arguments.output.lower().endswith(".npy")
    if count == len(entries) == 1 and (archive.lone or to_npy):
        [tree] = entries.values()
    save_tree(tree, arguments.output, None if to_npy else metadata, arguments.max_shard_size)
    if to_npy and metadata:
        print("toro: .npy has no room for metadata, so it was left out.", file=sys.stderr)
    print(f"Wrote {count:,} tensor{'s' * (count != 1)} to {arguments.output}.")
    return _OK


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB") from None


def _parser() -> argparse.ArgumentParser:
    style = argparse.RawDescriptionHelpFormatter
    about = "Work with files of PyTorch weights. No code from a file is ever run."
    parser = argparse.ArgumentParser("toro", description=about, epilog=_EXIT_CODES, formatter_class=style)
    commands = parser.add_subparsers(required=True, dest="command")

    def add(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=purpose, description=purpose, epilog=_EXIT_CODES, formatter_class=style
        )

    inspect = add("inspect", "list names, shapes, dtypes, sizes and metadata")
    inspect.add_argument("source", help=_SOURCE)
    inspect.add_argument("--verify", action="store_true", help="also read all data and compare its checksums")
    inspect.add_argument("--json", action="store_true", help="print JSON instead of a table")
    inspect.set_defaults(run=_inspect)

    diff = add("diff", "compare keys, shapes, dtypes and values")
    diff.add_argument("a", metavar="A", help=_SOURCE)
    diff.add_argument("b", metavar="B", help="another of those, in any format")
    diff.set_defaults(run=_diff)

    convert = add("convert", "save the same weights in another format")
    convert.add_argument("input", metavar="IN", help=_SOURCE)
    convert.add_argument(
        "output", metavar="OUT", help="a .safetensors, .pt, .pth, .bin, .ckpt, .npy or .npz file"
    )
    convert.add_argument(
        "--keys",
        nargs="+",
        metavar="KEY",
        help="keep only these names and what is under them; a lone mapping, such as state_dict, is unpacked",
    )
    convert.add_argument(
        "--max-shard-size", type=_size, metavar="SIZE", help="split into shards, such as 5GB"
    )
    convert.set_defaults(run=_convert)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may have letters that the terminal lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code: int = arguments.run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # `toro inspect | head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _CLOSED_PIPE
    except (ToroError, OSError) as error:
        print(
            f"toro: {printable(str(error))}",
            file=sys.stderr,
        )
        if isinstance(error, FormatError):
            return _BAD_FILE
        return _UNREACHABLE if isinstance(error, (OSError, ImportError)) else _USAGE
    except Exception:  # Python would exit with 1, which says that two files differ
        traceback.print_exc()
        return _FAILED
    return code


if __name__ == "__main__":
    sys.exit(main())
