"""`inspect`: are these weights healthy?"""
