"""Deliveries and views. Import the module for your toolkit, such as `textual` or `rich`.

To write a view, start with the docstring of `pieces.py`.
"""
