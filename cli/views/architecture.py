"""The view of `architecture`: the tree of modules, where the parameters lie, and the config's sizes."""

from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter

from tfdebug.analyzers.commands.architecture.report import ArchitectureReport, Module
from tfdebug.analyzers.core.wording import byte_size, counted, quantity
from tfdebug.analyzers.model.parameters import Size
from tfdebug.cli.views import Presentation, ranking
from tfdebug.cli.views.sections import Cell, Column, Facts, Page, Section, Share, Table, shape_text

_MAX_MODULES = 32
_MAX_ROWS = 8
_SIZE_COLUMNS = (Column("Parameters"), Column("Share", 1), Column("Bytes", 4))

SORT_KEYS: ranking.SortKeys = {key: attrgetter(f"size.{key}") for key in ("parameters", "bytes", "tensors")}


def page(report: ArchitectureReport, presentation: Presentation) -> Page:
    summary = report.summary
    subtitle = [counted(summary.tensors, "tensor"), byte_size(summary.bytes)]
    if len(summary.by_dtype) == 1:
        subtitle += summary.by_dtype
    if summary.experts:
        subtitle.append(f"{summary.experts_per_token or 'some'} of {summary.experts:,} experts per token")
    if summary.estimated_flops_per_token:
        subtitle.append(f"an estimated {quantity(summary.estimated_flops_per_token)} FLOPs per token")
    return Page(subtitle, list(_sections(report, presentation)) if report.modules else [])


def _sections(report: ArchitectureReport, presentation: Presentation) -> Iterator[Section]:
    summary, listing = report.summary, presentation.listing
    total = sum(size.parameters for size in summary.by_component.values())
    is_full = listing.all or presentation.spacious
    if listing.sort or listing.top:
        yield _ranked_layers(report.modules, presentation, total)
        return
    max_modules = ranking.MAX_ROWS_UNASKED if presentation.spacious else _MAX_MODULES
    yield _tree(report.modules, total, len(report.modules) if listing.all else max_modules)
    yield _sizes("Component", summary.by_component, total)
    if len(summary.by_dtype) > 1:
        yield _sizes("Dtype", summary.by_dtype, total)
    limit = None if is_full else _MAX_ROWS
    if stacks := report.stacks:
        columns = [Column(title) for title in ("Stack", "Blocks", "Width", "Feed-forward", "Experts")]
        rows = [[each.pattern, each.blocks, each.width, each.feed_forward, each.experts] for each in stacks]
        yield Table("Stacks", columns, rows[:limit], ranking.note_on_rest(len(rows[:limit]), len(rows), which=None))
    facts: list[tuple[str, Cell]] = [
        (v.name, f"{v.tokens:,} tokens × {v.width:,}") for v in report.vocabularies[:limit]
    ]
    facts += [(tie.name or "the head", f"is tied to {tie.to}") for tie in report.ties[:limit]]
    if limit and len(report.ties) > limit:
        facts.append(("more ties", len(report.ties) - limit))
    if facts:
        yield Facts("Vocabulary and ties", facts)
    if checks := report.config_checks:
        pairs = []
        for check in checks:
            in_weights = "" if check.weights == [check.config] else f" (weights: {check.weights_text})"
            pairs.append((check.key, f"{check.config:,}{in_weights}"))
        yield Facts("The config agrees" if all(check.agrees for check in checks) else "The config disagrees", pairs)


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


def _tree(modules: Sequence[Module], total: int, limit: int) -> Table:
    """Returns the table of the largest modules. No child is larger than its parent, so they still form a tree."""
    order = sorted(range(len(modules)), key=lambda index: (-modules[index].size.bytes, modules[index].depth))
    shown = [modules[index] for index in sorted(order[:limit])]
    labelled = [("· " * module.depth + module.name, module) for module in shown]
    return _module_table("Modules", labelled, total, ranking.note_on_rest(len(shown), len(modules), "largest"))


def _ranked_layers(modules: Sequence[Module], presentation: Presentation, total: int) -> Table:
    """Returns the table of the modules that have no children, in the order that `--sort` or `--top` asks for."""
    depths = [*(module.depth for module in modules[1:]), 0]
    layers = [module for module, following in zip(modules, depths, strict=True) if following <= module.depth]
    order, note = ranking.ranked(layers, presentation.listing, SORT_KEYS, "parameters")
    return _module_table("Layers", [(layers[index].path, layers[index]) for index in order], total, note)
