"""`gpusched report`: one HTML file, with its plots, its data and its script inside."""
