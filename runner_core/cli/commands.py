"""One function for each command. vLLM is imported only after the profile has been found valid."""

import os
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import median
from typing import Any
from urllib.parse import urlsplit

import attrs
from rich.console import Console
from rich.table import Table
from rich.text import Text

from runner_core import registry
from runner_core.cli import process
from runner_core.cli.check import check as check  # `main` looks for every command in this module
from runner_core.cli.check import names_an_accelerator
from runner_core.cli.parser import DEFAULT_MODEL, IMAGE_MODEL
from runner_core.profile.reading import builtin_profiles, load_profile
from runner_core.versions import import_bridge
from runner_strategies import Refusal


@contextmanager
def _progress(message: str) -> Iterator[None]:
    console = Console(stderr=True)
    if console.is_terminal:
        with console.status(Text(message)):
            yield
    else:
        print(f"{message} ...", file=sys.stderr, flush=True)
        yield


def _print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def _model(options: Namespace) -> str:
    return str(options.model or options.model_flag or DEFAULT_MODEL)


def _choose_platform(options: Namespace) -> None:
    """This must run before vLLM is imported. An accelerator is used only when the profile names it."""
    backend = load_profile(options.profile).backend
    if backend in (None, "auto"):
        os.environ.setdefault("RUNNER_PLATFORM", "cpu")
    elif registry.load(str(backend)).platform is not None:
        os.environ.setdefault("RUNNER_PLATFORM", str(backend))


def _engine_arguments(model: str, options: Namespace, flags: list[str]) -> dict[str, Any]:
    given = import_bridge("commands.engine").engine_flags(model, options.profile, flags)
    return {"use_tqdm_on_load": options.verbose, **given}


def _graph_use(stats: dict[str, Any]) -> str:
    eager = ", ".join(f"{reason} {count}" for reason, count in stats["eager_steps"].items())
    parts = [f"{stats['backend']} backend", f"{stats['graph_replays']} of {stats['steps']} steps replayed from a graph"]
    parts += [f"eager: {eager}"] if eager else []
    parts += [f"{stats['accepted']} of {stats['drafted']} drafts accepted"] if stats["drafted"] else []
    return "; ".join(parts)


def generate(options: Namespace, flags: list[str]) -> None:
    if options.image and options.raw:
        raise Refusal("--image needs the chat template, which says where an image goes; drop --raw")
    if absent := [path for path in options.image if not path.is_file()]:
        raise Refusal(f"--image {absent[0]}: there is no such file")
    model = options.model or (IMAGE_MODEL if options.image else DEFAULT_MODEL)
    _choose_platform(options)
    with _progress("Importing vLLM"), process.importing():
        generation = import_bridge("commands.generation")
    images = [generation.image_part(path) for path in options.image]
    with _progress(f"Loading {model}"):
        with process.importing():  # vLLM imports more while it reads the configuration
            arguments = _engine_arguments(model, options, flags)
            run = generation.Generation(arguments, options.prompts, images, chat=not options.raw)
        run.start(options.max_tokens)
    sampling = {name: getattr(options, name) for name in ("max_tokens", "temperature", "top_p", "seed")}
    waiting, done = [""] * len(options.prompts), set()
    showing, tokens, started = 0, 0, time.perf_counter()
    for index, text, count, finished in run.stream(**sampling):
        tokens += count
        waiting[index] += text
        if finished:
            done.add(index)
        while showing < len(waiting):  # answers are computed together, and shown one after another
            print(waiting[showing], end="\n\n" if showing in done else "", flush=True)
            waiting[showing] = ""
            if showing not in done:
                break
            showing += 1
    elapsed = time.perf_counter() - started
    stats = run.engine.collective_rpc("runner_stats")[0]
    print(f"{tokens} tokens in {elapsed:.2f} s, {tokens / elapsed:.1f} tokens/s; {_graph_use(stats)}", file=sys.stderr)


def serve(options: Namespace, flags: list[str]) -> None:
    _choose_platform(options)
    with process.importing():
        run = import_bridge("commands.engine").prepare_server(options.model, options.profile, flags)
    run()


def _urls(text: str) -> list[str]:
    urls = [url.strip().rstrip("/").removesuffix("/v1") for url in text.split(",", 1)]
    if not all(urlsplit(url).scheme in ("http", "https") and urlsplit(url).hostname for url in urls):
        raise Refusal(f"{text!r} is not a server's address, such as http://127.0.0.1:8100")
    return urls


def proxy(options: Namespace, flags: list[str]) -> None:
    from runner_core.proxy import app, local
    from runner_core.proxy.upstream import Server

    def servers(texts: list[str]) -> list[Server]:
        return [Server(urls[0], urls[1] if urls[1:] else None) for urls in map(_urls, texts)]

    profile, listening = load_profile(options.profile), (options.host, options.port, options.max_body_mib << 20)
    if options.model and not (options.prefill or options.decode):
        if names_an_accelerator(profile):
            raise Refusal(
                f"a local pair runs only on the CPU, as on {profile.backend} each server needs devices of its own. "
                "Start them with `runner-core serve`, and give --prefill and --decode"
            )
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the pair is stopped, even while it starts
        with local.local_pair(options.model, profile, flags) as (prefill, decode):
            app.run([prefill], [decode], *listening)
    elif options.prefill and options.decode and not (options.model or options.profile or flags):
        app.run(servers(options.prefill), servers(options.decode), *listening)
    else:
        raise Refusal("give either a MODEL with its profile and flags, or both --prefill and --decode")


def explain(options: Namespace, flags: list[str]) -> None:
    _choose_platform(options)
    with _progress("Reading the model's configuration"):
        with process.importing():
            arguments = _engine_arguments(_model(options), options, flags)
            planning = import_bridge("commands.planning")
        plan = planning.plan(arguments)
    if plan.needs:
        rows = [(decision.role, decision.name, decision.reason) for decision in plan.selection.decisions]
        unused = {"context_parallel": "one rank computes every token", "proposer": "no speculation was asked for"}
        rows += [(role, "none", reason) for role, reason in unused.items() if role not in [row[0] for row in rows]]
        _print_table(["hook", "taken by", "why"], rows)
        print()
        _print_memory(plan)
        print()
        if plan.portable_operations:
            _print_table(["runs its portable default", "why"], list(plan.portable_operations.items()))
        else:
            print("The backend has a kernel for every operation that this model uses.")
    if plan.refusals:
        raise Refusal("\nrunner-core: ".join(plan.refusals))


def _print_memory(plan: Any) -> None:
    needs = plan.needs
    sizes = [
        ("weights", needs.weights - needs.weight_copies, "as the checkpoint has them"),
        ("packed copies", needs.weight_copies, "second layouts, padding, rope tables and LoRA slots"),
        ("graphs", needs.graphs, "their shared pool"),
        ("activations", needs.activations + needs.logits, "of a full step, with its logits"),
        ("penalties", needs.penalties, "if every request has them"),
        ("workspace", needs.plugin_scratch, "the plugins' scratch"),
        ("KV cache", plan.kv_bytes, f"{plan.kv_tokens:,} tokens"),
    ]
    if plan.loading_excess:
        sizes.append(("loading", plan.loading_excess, "more for a moment, while the largest weight is packed"))
    _print_table(["memory of a rank", "MiB", ""], [(name, f"{size / 2**20:,.1f}", note) for name, size, note in sizes])


def plugins(options: Namespace, flags: list[str]) -> None:
    load_profile(options.profile)
    rows = []
    for name in registry.installed():
        try:
            plugin = registry.load(name)
        except Refusal as error:
            rows.append(("broken", name, "", str(error)))
        else:
            summary = (plugin.__doc__ or "").strip().partition("\n")[0]
            rows.append((plugin.role, name, ", ".join(attrs.fields_dict(plugin.Options)), summary))
    _print_table(["role", "name", "options", ""], sorted(rows))
    print("\nBuilt-in profiles:", ", ".join(builtin_profiles()))


def bench(options: Namespace, flags: list[str]) -> None:
    _choose_platform(options)
    with _progress("Importing vLLM"), process.importing():
        arguments = _engine_arguments(_model(options), options, flags)
        measure = import_bridge("commands.throughput").measure
    with _progress(f"Loading {_model(options)}"):
        llm = import_bridge("commands.engine").start(arguments)
    with _progress("Measuring"):
        measure(llm, [1], options.prompt_tokens, options.new_tokens)  # the first pass touches fresh memory
        rounds = [
            measure(llm, options.requests, options.prompt_tokens, options.new_tokens) for _ in range(options.rounds)
        ]
    _print_table(["phase, requests", "tokens/s"], [(key, f"{median(r[key] for r in rounds):.1f}") for key in rounds[0]])
    stats = llm.collective_rpc("runner_stats")[0]
    print(f"{_graph_use(stats)}; warm-up and capture took {stats['warm_up_seconds']:.1f} s")
