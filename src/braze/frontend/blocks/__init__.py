"""Spares Dynamo the bytecode of equal modules, whose nodes and guards are copied instead."""
