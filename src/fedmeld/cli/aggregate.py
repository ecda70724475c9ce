"""`fedmeld aggregate`."""

import sys
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import typer

from fedmeld.cli.console import (
    AsJson,
    Buffers,
    Frozen,
    Imports,
    Trained,
    complain,
    import_modules,
    print_json,
    print_table,
    progress_bar,
    say,
)
from fedmeld.errors import InvalidValueError


def aggregate(
    files: Annotated[
        list[Path],
        typer.Argument(
            help="Model files (.safetensors, .npz, .npy, .pt, .keras, .h5), Hugging Face folders or LoRA folders."
        ),
    ],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="PATH", help="A file, whose ending sets the format, or a folder.")
    ],
    strategy: Annotated[str, typer.Option("--strategy", "-s", help="Steps, such as 'multi_krum(f=2)'.")] = "mean",
    weights: Annotated[str | None, typer.Option(metavar="1,2,...", help="One for each file.")] = None,
    base: Annotated[Path | None, typer.Option(help="The global model that the clients started from.")] = None,
    buffers: Buffers = None,
    frozen: Frozen = None,
    trained: Trained = None,
    seed: Annotated[int, typer.Option(help="For steps that draw at random.")] = 0,
    memory: Annotated[str, typer.Option(metavar="SIZE", help="The most memory to use for reading files.")] = "1GB",
    rank: Annotated[
        int | None, typer.Option(help="Cut merged LoRA adapters to this rank. By default PEFT folders are exact.")
    ] = None,
    force: Annotated[
        bool,
        typer.Option("--force", help="Replace a file that no earlier merge wrote, or merge an earlier output again."),
    ] = False,
    imports: Imports = None,
    as_json: AsJson = False,
) -> None:
    """Merge models, or LoRA adapters, into one."""
    from fedmeld.files import provenance
    from fedmeld.kernels import threads
    from fedmeld.merge import merge
    from fedmeld.models.roles import Declared
    from fedmeld.round.release import release
    from fedmeld.strategy import Strategy

    import_modules(imports)
    steps = Strategy.parse(strategy)
    if weights is not None and not steps.rule.uses_weights():
        complain(f"Warning: {steps.rule.name} ignores --weights.")
    declared = Declared(*(tuple(patterns or ()) for patterns in (buffers, frozen, trained)))
    if not force:
        # The shell turns `-o site*` into `-o site1 site2 site3`.
        may_be_globbed = any(word == output and Path(after) in files for word, after in pairwise(sys.argv))
        provenance.check_meant(Path(output), files, base, may_be_globbed)
    with progress_bar("Merging") as update:
        threads.progress.set(update)
        merged = merge(files, steps, _numbers(weights), base, None, declared, seed, output, memory, rank)
        report = release(merged.setting, merged.outcome)
    provenance.record(Path(output), files)

    for name, reason in report.rejected.items():
        complain(f"Warning: left out {name}: {reason}.")
    if as_json:
        summary = {"output": str(output), "strategy": str(steps), "f": report.f}
        summary |= {} if merged.outcome.error is None else {"error": merged.outcome.error}
        print_json(summary | {"influence": report.influence, "left_out": report.rejected})
        return
    shown = [
        (name, f"{report.influence[name]:.1%}" if name in report.influence else "left out") for name in map(str, files)
    ]
    print_table(["file", "influence"], shown)
    say(f"Wrote {output}: {steps} of {len(report.influence)} models, withstanding f={report.f}.")
    if (error := merged.outcome.error) is not None:
        kept = f"rank {rank}" if rank else "their rank"
        cut = f"Cutting to {kept} leaves a relative error of {error:.3g} in the products B·A."
        say(cut if rank or error else "The products B·A are merged exactly.")


def _numbers(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(word) for word in text.strip("[], ").replace(",", " ").split()]
    except ValueError:
        raise InvalidValueError(f"--weights takes numbers with commas, such as 100,250, not {text!r}.") from None
