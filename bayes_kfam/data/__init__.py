"""Users' tables, series, sequences and graphs: checked, named, encoded and scaled."""
