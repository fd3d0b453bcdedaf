"""`DebugSession`, after trustformers-debug: every analyzer behind one object, with one report."""
