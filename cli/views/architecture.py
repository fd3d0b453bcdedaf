"""The view of `architecture`: the tree of modules, where the parameters lie, and the config's sizes."""

from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter

from tfdebug.analyzers.commands.architecture.report import ArchitectureReport, Module
from tfdebug.analyzers.core.wording import byte_size, counted, quantity
from tfdebug.analyzers.model.parameters import Size
from tfdebug.cli.views import Presentation, ranking
from tfdebug.cli.views.heat_maps import shape_text
from tfdebug.cli.views.sections import Cell, Column, Facts, Page, Section, Share, Table

_MOST_MODULES, _MOST_ROWS = 32, 8
_SIZE_COLUMNS = (Column("Parameters"), Column("Share", 1), Column("Bytes", 4))

SORT_KEYS: ranking.SortKeys = {key: attrgetter(f"size.{key}") for key in ("parameters", "bytes", "tensors")}


def page(report: ArchitectureReport, presentation: Presentation) -> Page:
    summary = report.summary
    subtitle = [counted(summary.tensors, "tensor"), byte_size(summary.bytes)]
    subtitle += list(summary.by_dtype) if len(summary.by_dtype) == 1 else []
    if summary.experts:
        subtitle.append(f"{summary.experts_per_token or 'some'} of {summary.experts:,} experts a token")
    if summary.estimated_flops_per_token:
        subtitle.append(f"an estimated {quantity(summary.estimated_flops_per_token)} FLOPs a token")
    return Page(subtitle, list(_sections(report, presentation)) if report.modules else [])


def _sections(report: ArchitectureReport, presentation: Presentation) -> Iterator[Section]:
    summary, listing = report.summary, presentation.listing
    total = sum(size.parameters for size in summary.by_component.values())
    is_full = listing.all or presentation.spacious
    if listing.sort or listing.top:
        yield _ranked_layers(report.modules, presentation, total)
        return
    yield _tree(
        report.modules,
        total,
        len(report.modules) if listing.all else ranking.MOST_ROWS_UNASKED if is_full else _MOST_MODULES,
    )
    yield _sizes("Component", summary.by_component, total)
    if len(summary.by_dtype) > 1:
        yield _sizes("Dtype", summary.by_dtype, total)
    most = None if is_full else _MOST_ROWS
    if stacks := report.stacks:
        columns = [Column(title) for title in ("Stack", "Blocks", "Width", "Feed-forward", "Experts")]
        rows = [[each.pattern, each.blocks, each.width, each.feed_forward, each.experts] for each in stacks]
        yield Table("Stacks", columns, rows[:most], _note(len(rows[:most]), len(rows)))
    facts: list[tuple[str, Cell]] = [(v.name, f"{v.tokens:,} tokens × {v.width:,}") for v in report.vocabularies[:most]]
    facts += [(tie.name or "the head", f"is tied to {tie.to}") for tie in report.ties[:most]]
    facts += [("more ties", len(report.ties) - most)] if most and len(report.ties) > most else []
    if facts:
        yield Facts("Vocabulary and ties", facts)
    if checks := report.config_checks:
        pairs = [(c.key, f"{c.config:,}" + f" (weights: {c.weights_text})" * (c.weights != [c.config])) for c in checks]
        yield Facts("The config agrees" if all(check.agrees for check in checks) else "The config disagrees", pairs)


def _note(shown: int, count: int) -> str:
    return f"{shown:,} of {count:,}; --all lists every one." if shown < count else ""


def _size_cells(size: Size, total: int) -> list[Cell]:
    return [size.parameters, Share(size.parameters / total) if size.parameters else None, byte_size(size.bytes)]


def _sizes(title: str, sizes: Mapping[str, Size], total: int) -> Table:
    rows = [[name, size.tensors, *_size_cells(size, total)] for name, size in sizes.items()]
    return Table(f"By {title.lower()}", [Column(title), Column("Tensors", 3), *_SIZE_COLUMNS], rows)


def _module_table(title: str, labelled: Sequence[tuple[str, Module]], total: int, note: str) -> Table:
    rows: list[list[Cell]] = [
        [
            label,
            module.repeats if "*" in module.path else None,
            None if module.shape is None else shape_text(module.shape),
            *_size_cells(module.size, total),
        ]
        for label, module in labelled
    ]
    return Table(title, [Column("Module"), Column("n", 2), Column("Shape", 3), *_SIZE_COLUMNS], rows, note)


def _tree(modules: Sequence[Module], total: int, most: int) -> Table:
    """Keeps the largest. No child is larger than its parent, so what is kept is still a tree."""
    order = sorted(range(len(modules)), key=lambda index: (-modules[index].size.bytes, modules[index].depth))
    shown = [modules[index] for index in sorted(order[:most])]
    labelled = [("· " * module.depth + module.name, module) for module in shown]
    note = _note(len(shown), len(modules))
    return _module_table("Modules", labelled, total, note and f"The largest {note}")


def _ranked_layers(modules: Sequence[Module], presentation: Presentation, total: int) -> Table:
    depths = [*(module.depth for module in modules[1:]), 0]
    layers = [module for module, following in zip(modules, depths, strict=True) if following <= module.depth]
    order, note = ranking.ranked(layers, presentation.listing, SORT_KEYS, "parameters")
    return _module_table("Layers", [(layers[index].path, layers[index]) for index in order], total, note)
