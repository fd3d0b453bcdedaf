"""Shows and saves a report for a caller in Python. The methods of `Report` call these functions."""

import html

from tfdebug.analyzers.core.options import Format
from tfdebug.analyzers.core.report import Report
from tfdebug.cli.destination import open_destination
from tfdebug.cli.options import Listing, Output
from tfdebug.cli.overwrite import reject_overwriting_inputs
from tfdebug.cli.publish import format_of, reporter_for
from tfdebug.cli.reporters.terminal import PlainText
from tfdebug.cli.views import Presentation
from tfdebug.loaders.types import PathLike, checked_path

_FRAME_STYLE = "width:100%;height:480px;max-height:900px;border:1px solid #8884;box-sizing:border-box"
_FIT_FRAME = (
    "const page=this.contentDocument.documentElement;"
    "new ResizeObserver(()=>{if(page.offsetHeight)this.style.height=page.offsetHeight+3+'px'}).observe(page)"
)
"""Keeps the frame as tall as its page. A notebook may load a frame before it has laid it out."""
_PAGE_STYLE = "<style>body{padding:16px}.scroll{max-height:420px}</style>"
"""The page limits its tables by the window's height, which in a frame follows from the page's own."""


def render(report: Report, format: Format, *, all: bool = False) -> str:
    """Returns the report in one of the command's formats, without colour."""
    text = PlainText()
    reporter_for(Output(format=format)).write([report], Presentation(Listing(all=all)), text)
    return text.getvalue()


def save(report: Report, path: PathLike, format: Format | None, *, all: bool = False) -> None:
    """Writes the report as `-o` does."""
    output = Output(format=format, output=checked_path(path))
    inputs = [*report.inputs, *(source.path for source in report.sources), *filter(None, [report.policy.config])]
    reject_overwriting_inputs(output.output, inputs)
    text = render(report, format_of(output), all=all)
    with open_destination(output.output) as stream:
        stream.write(text)


def notebook_html(report: Report) -> str:
    """Returns the HTML report in a frame, so that its styles and script and the notebook's stay apart.

    The text within the frame's tags is for viewers that remove frames, as Jupyter does in an untrusted notebook.
    """
    page = render(report, "html").replace("</head>", f"{_PAGE_STYLE}</head>", 1)
    return (
        f'<iframe title="tfdebug {report.command}" style="{_FRAME_STYLE}" onload="{html.escape(_FIT_FRAME)}" '
        f'srcdoc="{html.escape(page)}">{html.escape(repr(report))}</iframe>'
    )
