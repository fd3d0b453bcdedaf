"""`dynamics`: did the loss converge, plateau, spike, diverge or overfit?"""
