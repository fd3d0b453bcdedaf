"""What the end of a job's console output says: how far the job got, and what stopped it."""
