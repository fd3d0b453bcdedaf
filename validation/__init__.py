"""Measures tfdebug's false alarms and missed faults, on published models and on planted faults: `make validate`."""
