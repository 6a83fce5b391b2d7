"""The command line's arguments. This module imports nothing heavy, so that --help answers at once."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import Any

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CHECK_STAGES = "operations", "graphs", "collectives", "model", "speeds"
PASSED_ON = "Any other flag goes to vLLM, and comes after the arguments above."


def at_least(minimum: int) -> Callable[[str], int]:
    """Returns an argparse type for integers of at least `minimum`."""

    def number(text: str) -> int:
        if int(text) < minimum:
            raise ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return number


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="runner-core", description="A small model runner for vLLM whose decisions are plugins."
    )
    subparsers = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, epilog: str | None = PASSED_ON) -> ArgumentParser:
        sub = subparsers.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        sub.add_argument(
            "--profile",
            action="append",
            help="a TOML file or a built-in name; repeatable, and later ones win (default: $RUNNER_PROFILE)",
        )
        sub.add_argument("--verbose", action="store_true", help="show vLLM's log, and tracebacks")
        return sub

    def model_argument(sub: ArgumentParser) -> None:
        sub.add_argument("model", nargs="?", help=f"a folder or a Hugging Face name (default: {DEFAULT_MODEL})")
        sub.add_argument("--model", dest="model_flag", metavar="MODEL", help="the same, as a flag")

    generate = command("generate", "Answer prompts, streaming the text.")
    generate.add_argument("prompts", nargs="+", metavar="PROMPT")
    generate.add_argument(
        "--model", help=f"a folder or a Hugging Face name (default: {DEFAULT_MODEL}, or {IMAGE_MODEL} with --image)"
    )
    generate.add_argument(
        "--image", action="append", default=[], type=Path, metavar="FILE", help="shown with each prompt; repeatable"
    )
    generate.add_argument("--max-tokens", type=at_least(1), default=256, help="for each answer (default: %(default)s)")
    generate.add_argument("--temperature", type=float, default=0.0, help="(default: 0, the likeliest token)")
    generate.add_argument("--top-p", type=float, default=1.0)
    generate.add_argument("--seed", type=int)
    generate.add_argument("--raw", action="store_true", help="continue the text, without the chat template")

    serve = command("serve", "Run vLLM's OpenAI server on this runner, on 127.0.0.1 unless --host says otherwise.")
    serve.add_argument("model", help="a folder or a Hugging Face name")

    proxy = command("proxy", "Front prefill and decode servers with one OpenAI API, or start a local pair for MODEL.")
    proxy.add_argument("model", nargs="?", help="start a prefill and a decode server for it on this machine")
    server: dict[str, Any] = {"action": "append", "default": [], "metavar": "URL"}
    proxy.add_argument("--prefill", help="a prefill server; URL,BOOTSTRAP_URL for Mooncake; repeatable", **server)
    proxy.add_argument("--decode", help="a decode server; repeatable", **server)
    proxy.add_argument("--host", default="127.0.0.1", help="(default: %(default)s)")
    proxy.add_argument("--port", type=at_least(1), default=8000, help="(default: %(default)s)")
    proxy.add_argument("--max-body-mib", type=at_least(1), default=8, help="of a request (default: %(default)s)")

    model_argument(command("explain", "Show the plugins, memory plan and refusals for a model. Loads no weights."))
    command("plugins", "List the installed plugins and the built-in profiles.", epilog=None)

    check = command("check", "Test plugins or a backend against the reference. Needs no vLLM or model.", epilog=None)
    check.add_argument("plugins", nargs="*", metavar="PLUGIN", help="(default: the backend, and those in the profile)")
    check.add_argument("--backend", help="to run on (default: the profile's)")
    check.add_argument(
        "--report",
        nargs="*",
        choices=CHECK_STAGES,
        metavar="STAGE",
        help=f"check the hardware and print a report; the default on an accelerator. Stages: {', '.join(CHECK_STAGES)}",
    )

    bench = command("bench", "Measure decode and prefill speed through vllm.LLM.")
    model_argument(bench)
    bench.add_argument(
        "--requests", type=at_least(1), nargs="+", default=[1, 8, 32], help="batch sizes (default: 1 8 32)"
    )
    bench.add_argument("--prompt-tokens", type=at_least(1), default=128, help="(default: %(default)s)")
    bench.add_argument("--new-tokens", type=at_least(4), default=64, help="(default: %(default)s)")
    bench.add_argument("--rounds", type=at_least(1), default=3, help="the median is reported (default: %(default)s)")
    return parser
