"""Files in and out: CSV, JSON Lines and Parquet, at local paths or fsspec URLs.

Nothing here knows of runs. `reading.py` gives a file's rows, and `folder.py` writes a loop's.
"""
