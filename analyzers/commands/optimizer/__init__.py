"""`optimizer`: is the state sound, and how large are its updates?"""
