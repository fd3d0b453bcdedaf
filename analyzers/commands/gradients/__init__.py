"""`gradients`: do gradients explode, vanish or stop, and where?"""
