"""`memory`: what holds a device's memory, or what training a model would take."""
