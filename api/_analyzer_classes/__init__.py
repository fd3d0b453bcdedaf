"""The classes of the Rust originals, as wrappers of the analyzers; see docs/rust-originals.md."""
