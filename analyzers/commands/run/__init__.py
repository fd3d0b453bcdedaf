"""`tfdebug run`: every analysis over a training folder, joined on one timeline."""
