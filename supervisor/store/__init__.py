"""The service's SQLite database: one module for each table's statements."""
