"""Kernels with faulty derivatives, written out in operations that autograd differentiates rightly to any order.

Each formula has the parameters of the torch function that it stands for, and trusts its arguments.
"""
