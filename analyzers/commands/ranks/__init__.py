"""`ranks`: do the ranks of a job agree?"""
