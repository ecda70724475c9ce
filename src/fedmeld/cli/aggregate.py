"""`fedmeld aggregate`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from fedmeld.cli.console import AsJson, Imports, complain, import_modules, print_json, print_table, progress_bar, say
from fedmeld.errors import InvalidValueError, ModelError


def aggregate(
    files: Annotated[list[Path], typer.Argument(help="Model files: .safetensors, .npz, .npy, .pt or .pth.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write. Its ending sets the format.")],
    strategy: Annotated[str, typer.Option("--strategy", "-s", help="Steps, such as 'multi_krum(f=2)'.")] = "mean",
    weights: Annotated[str | None, typer.Option(metavar="1,2,...", help="One for each file.")] = None,
    base: Annotated[Path | None, typer.Option(help="The global model that the clients started from.")] = None,
    buffers: Annotated[
        list[str] | None, typer.Option("--buffers", metavar="PATTERN", help="Statistics beyond BatchNorm's.")
    ] = None,
    seed: Annotated[int, typer.Option(help="For steps that draw at random.")] = 0,
    imports: Imports = None,
    as_json: AsJson = False,
) -> None:
    """Merge model files into one."""
    from fedmeld.aggregation import merge
    from fedmeld.kernels import threads
    from fedmeld.models.files import write_model
    from fedmeld.strategy import Strategy

    import_modules(imports)
    steps = Strategy.parse(strategy)
    _check_paths(files, base, output)
    if weights is not None and not steps.rule.uses_weights():
        complain(f"Warning: {steps.rule.name} ignores --weights.")
    with progress_bar("Merging") as update:
        threads.progress.set(update)
        merged = merge(files, steps, weights=_numbers(weights), base=base, buffers=buffers or (), seed=seed)
        influence = merged.outcome.influence()
    with _about(output):
        write_model(output, merged.model, _shared_metadata([Path(name) for name in influence]))

    for name, reason in merged.left_out.items():
        complain(f"Warning: left out {name}: {reason}.")
    if as_json:
        summary = {"output": str(output), "strategy": str(steps), "f": merged.outcome.f}
        print_json(summary | {"influence": influence, "left_out": merged.left_out})
        return
    shown = [(name, f"{influence[name]:.1%}" if name in influence else "left out") for name in map(str, files)]
    print_table(["file", "influence"], shown)
    say(f"Wrote {output}: {steps} of {len(influence)} models, withstanding f={merged.outcome.f}.")


@contextmanager
def _about(output: Path) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"Output {str(output)!r}: {error}.") from error


def _check_paths(files: Sequence[Path], base: Path | None, output: Path) -> None:
    from fedmeld.models.files import format_of

    with _about(output):
        format_of(output)
        if not output.parent.is_dir():
            raise ModelError("its folder does not exist")
        for path in [*files, base] if base else files:
            if output.exists() and path.exists() and output.samefile(path):
                raise ModelError(f"it would overwrite the input {str(path)!r}")
    seen: dict[Path, Path] = {}
    for path in files:
        if seen.setdefault(path.resolve(), path) is not path:
            raise InvalidValueError(f"The model {str(path)!r} is given twice.")


def _numbers(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(word) for word in text.strip("[], ").replace(",", " ").split()]
    except ValueError:
        raise InvalidValueError(f"--weights takes numbers with commas, such as 100,250, not {text!r}.") from None


def _shared_metadata(files: Sequence[Path]) -> dict[str, str]:
    """What most of the files say, so that no one site's notes pass on, and the format that loaders ask for."""
    from fedmeld.models.files import SAFETENSORS, TORCH, format_of, safetensors_metadata

    said: Counter[tuple[str, str]] = Counter()
    for path in files:
        if format_of(path) is SAFETENSORS:
            said.update(safetensors_metadata(path).items())
        elif format_of(path) is TORCH:
            said["format", "pt"] += 1
    return {key: value for (key, value), count in said.most_common()[::-1] if key == "format" or 2 * count > len(files)}
