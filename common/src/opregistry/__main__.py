"""`python -m opregistry list | info NAME | check [NAME ...]`."""

import argparse
import inspect
import sys

from opregistry._registry import get, installed, names, spec


def _list() -> None:
    offers = [offer for name in names() for offer in installed().offers[name]]
    name_width = max(map(len, names()), default=0)
    provider_width = max((len(provider) for provider, _ in offers), default=0)
    for provider, op in offers:
        print(f"{op.name:{name_width}}  {provider:{provider_width}}  {op.summary}")


def _info(name: str) -> None:
    op, function = spec(name), get(name)
    print(f"{name}: {op.summary}\n")
    print(f"provider:  {installed().offers[name][0][0]}")
    print(f"target:    {op.target}\nreference: {op.reference}\n")
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    print(f"{name}{bare}\n\n{inspect.getdoc(function) or ''}")


def _check(chosen: list[str], dtype: str | None) -> bool:
    for name in chosen:
        spec(name)
    if not names():
        raise LookupError("no ops are installed; install some from the seqops repository")
    from opregistry._check import check

    return check(chosen or names(), dtype) and bool(chosen or not installed().broken)


def main() -> int:
    parser = argparse.ArgumentParser("python -m opregistry", description="The installed ops.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="list the ops")
    commands.add_parser("info", help="describe one op").add_argument("name")
    check = commands.add_parser("check", help="run ops against their references on this machine")
    check.add_argument("names", nargs="*", metavar="name", help="default: all")
    check.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="default: bfloat16 on a GPU, float32 on a CPU",
    )
    args = parser.parse_args()

    for problem in installed().broken:
        print(f"warning: {problem}", file=sys.stderr)
    try:
        if args.command == "list":
            _list()
        elif args.command == "info":
            _info(args.name)
        elif not _check(args.names, args.dtype):
            return 1
    except (LookupError, ImportError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
