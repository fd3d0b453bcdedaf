"""The classes of the Rust originals, as fronts on the analyzers; see docs/rust-originals.md."""
