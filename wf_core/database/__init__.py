"""What runs share: the cache and the rate limits, in SQLite or PostgreSQL.

Importing SQLAlchemy takes time, so other packages import only `settings.py` until they need more.
"""
