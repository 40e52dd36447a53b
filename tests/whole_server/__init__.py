"""A seeded test of the whole server. CONTRIBUTING.md says how to run it and how to add to it.

A seed draws a `Scenario`: servers, their models, and rounds of traffic with faults. `run` plays it
and records every call, and `judge` then compares the record with what the scenario allows.
"""
