"""How a job ended: finished, still running, cut short or crashed."""
