"""Deliveries and views. Import the module for your toolkit: `tk`, `qt`, `textual` or `rich`."""
