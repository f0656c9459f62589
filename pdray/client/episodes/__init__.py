"""Agents' episodes, as gateways record them and trainers fetch them."""
