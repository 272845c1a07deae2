"""The rules of the table, one file for each family of operators."""
