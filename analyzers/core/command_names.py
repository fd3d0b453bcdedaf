"""The registry of commands. It imports nothing, since `import tfdebug` needs it before Ctrl-C is handled."""

COMMAND_NAMES = (
    "inspect",
    "compare",
    "gradients",
    "optimizer",
    "dynamics",
    "run",
    "fix",
    "export",
    "architecture",
    "spectrum",
    "attention",
    "activations",
    "saliency",
    "graph",
    "ranks",
    "browse",
    "profile",
    "memory",
    "energy",
    "lint",
)
"""The folders of `analyzers/commands/`, in the order of `--help`."""
