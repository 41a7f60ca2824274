"""The service's SQLite database: one module for each table's statements.

The packages beside it import it, and it imports none of them.
"""
