def dynamics() -> int:
    """Did the loss converge, plateau, spike, diverge or overfit?"""
    return 2
