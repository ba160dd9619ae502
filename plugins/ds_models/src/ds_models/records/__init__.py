"""Reading the files and data sets that users bring, as rows or as plain text."""
