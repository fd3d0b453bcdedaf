"""`tfdebug schema`: prints the JSON Schema of the reports."""


def schema() -> int:
    """Print the JSON Schema of the reports."""
    import json

    from tfdebug.analyzers.core.saved_reports import report_schema
    from tfdebug.cli.destination import open_destination

    with open_destination(None) as stream:
        stream.write(json.dumps(report_schema(), indent=1) + "\n")
    return 0
