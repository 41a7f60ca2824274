"""The Gateway's own database: PostgreSQL in production, SQLite when nothing is set up.

It may import `contract`.
"""
