"""One reader per file format. Each streams its file as rows, whatever their fields mean."""
